import gc
import importlib
import random
import statistics

import click
import torch

from benchmarks import sweep, timing

FAMILIES = ("embedding",)


@click.command(help=sweep.__doc__)
@click.option("--device", type=torch.device, default=timing.default_device)
@click.option("--seed", default=0)
@click.option("--cases", default=12, help="For each family.")
@click.option("--worst", default=20, help="How many results to list.")
@click.argument("families", nargs=-1, type=click.Choice(FAMILIES))
def main(
    device: torch.device, seed: int, cases: int, worst: int, families: tuple[str, ...]
) -> None:
    print(f"{timing.describe(device)}, seed {seed}. Times in µs.\n")
    results: list[sweep.Result] = []
    for family in families or FAMILIES:
        measure = importlib.import_module(f"benchmarks.sweep.{family}").measure
        for case in range(cases):
            torch.manual_seed(seed + case)
            results += measure(random.Random(f"{family} {seed} {case}"), device)
            gc.collect()
    results.sort(key=lambda result: result.ratio)
    timing.print_header("Case", "Interface", "Peer", "Its time", "Ours", "Speed-up")
    for each in results[:worst]:
        times = (each.peer_time, each.our_time, timing.speedup(each.ratio))
        timing.print_row(each.case, each.interface, each.peer, *times)
    mean = statistics.geometric_mean(result.ratio for result in results)
    slower = sum(result.ratio < 1 for result in results)
    print(f"\n{len(results)} timings: geometric mean {timing.speedup(mean)}, {slower} below 1x")


main()
