import gc
import importlib
import random
import statistics

import click
import torch

from benchmarks import sweep, timing

FAMILIES = ("embedding", "sampling")
TITLES = ("Case", "Interface", "Peer", "Its time", "Ours", "Speed-up")


def show(result: sweep.Result) -> None:
    times = (result.peer_time, result.our_time, timing.speedup(result.ratio))
    timing.print_row(result.case, result.interface, result.peer, *times)


@click.command(help=sweep.__doc__)
@click.option("--device", type=torch.device, default=timing.default_device)
@click.option("--seed", default=0)
@click.option("--cases", default=12, help="For each family.")
@click.option("--worst", default=10, help="How many results to list again at the end.")
@click.argument("families", nargs=-1, type=click.Choice(FAMILIES))
def main(
    device: torch.device, seed: int, cases: int, worst: int, families: tuple[str, ...]
) -> None:
    print(f"{timing.describe(device)}, seed {seed}. Times in µs.\n")
    results: list[sweep.Result] = []
    timing.print_header(*TITLES)
    for family in families or FAMILIES:
        measure = importlib.import_module(f"benchmarks.sweep.{family}").measure
        for case in range(cases):
            torch.manual_seed(seed + case)
            for result in measure(random.Random(f"{family} {seed} {case}"), device):
                results.append(result)
                show(result)
            gc.collect()
    results.sort(key=lambda result: result.ratio)
    print("\nThe worst:\n")
    timing.print_header(*TITLES)
    for result in results[:worst]:
        show(result)
    mean = statistics.geometric_mean(result.ratio for result in results)
    slower = sum(result.ratio < 1 for result in results)
    print(f"\n{len(results)} timings: geometric mean {timing.speedup(mean)}, {slower} below 1x")


main()
