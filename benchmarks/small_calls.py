"""Times calls that are so small that Python takes most of their time, in every family.

    python -m benchmarks.small_calls [--against CHECKOUT] [--only PATTERN]

Each checkout runs in a process of its own. They take turns of a few milliseconds, so noise falls on
both alike. Against itself, a checkout shows how much noise is left.
"""

import argparse
import hashlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from benchmarks.timing import default_device, describe, print_header, print_row

ROOT = Path(__file__).resolve().parent.parent
ROWS, DIM, SAMPLES, BAG = 1000, 16, 4, 2
TURN_SECONDS, TURNS = 0.003, 7

Call = Callable[[], object]


# The cases import kernelgen themselves, since only a worker knows which checkout it times.
def new_bags(count, device, kind="Table", **options):
    import kernelgen

    shape = (DIM,) if kind == "VirtualTable" else (ROWS, DIM)
    tables = [getattr(kernelgen, kind)(*shape) for _ in range(count)]
    return kernelgen.EmbeddingBags(tables, device=device, **options)


def fused(count, device, kind="Table", **options):
    from kernelgen import optim

    bags = new_bags(count, device, kind)
    return bags, optim.RowwiseAdagrad(bags, lr=0.01, **options)


def unfused(count, device, **options):
    """It has no optimizer, whose time would be torch's."""
    return new_bags(count, device, **options), None


def quantized(count, device):
    from kernelgen.quantized import quantize

    return quantize(new_bags(count, device), "int8"), None


def adapter(count, device, kind):
    from kernelgen import fbgemm

    on_cpu = device.type == "cpu"
    location = fbgemm.EmbeddingLocation["HOST" if on_cpu else "DEVICE"]
    if kind == "dense":
        shapes = [(ROWS, DIM)] * count
        return fbgemm.DenseTableBatchedEmbeddingBagsCodegen(shapes, use_cpu=on_cpu), None
    if kind == "inference":
        tables = [(f"t{i}", ROWS, DIM, fbgemm.SparseType.INT8, location) for i in range(count)]
        return fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(tables, device=device), None
    tables = [(ROWS, DIM, location, fbgemm.ComputeDevice["CPU" if on_cpu else "CUDA"])] * count
    options = {"optimizer": fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD, "device": device}
    return fbgemm.SplitTableBatchedEmbeddingBagsCodegen(tables, **options), None


def lookup(build, count, trains, device, wrap) -> Call:
    """A step is forward, backward, any fused update, and clearing the gradients."""
    module, optimizer = build(count, device)
    indices = torch.randint(ROWS, (count * SAMPLES * BAG,), device=device)
    offsets = torch.arange(0, len(indices) + 1, BAG, device=device)
    forward = partial(wrap(module), indices, offsets)
    gradient = torch.randn(SAMPLES, count * DIM, device=device)

    def step():
        forward().backward(gradient)
        if optimizer is None:
            module.zero_grad()
        else:
            optimizer.step()
            optimizer.zero_grad()

    if optimizer is not None:
        step()  # creates a virtual table's rows
    torch.set_grad_enabled(trains)
    return step if trains else forward


def sample(device, wrap) -> Call:
    from kernelgen import sampling

    logits = torch.randn(1, 1000, device=device)
    return partial(wrap(lambda logits: sampling.sample(logits, top_k=50, top_p=0.9)), logits)


def softmax(device, wrap) -> Call:
    from kernelgen import sampling

    return partial(wrap(sampling.softmax), torch.randn(1, 1000, device=device))


def delta(form, device, wrap) -> Call:
    from kernelgen import delta_rule

    trains, tokens = form == "training", 1 if form.startswith("decode") else 8
    q, k, v = (torch.randn(1, tokens, 1, 128, device=device).bfloat16() for _ in range(3))
    g, beta = -torch.rand(1, tokens, 1, device=device), torch.rand(1, tokens, 1, device=device)
    state = torch.zeros(1, 1, 128, 128, device=device)
    function, options = delta_rule.chunk_gated_delta_rule, {}
    if form == "decode":
        function = delta_rule.fused_recurrent_gated_delta_rule
        options = {"initial_state": state, "output_final_state": True}
    elif form == "decode in place":
        function = delta_rule.fused_recurrent_gated_delta_rule_update
        options = {"state_pool": state, "state_indices": torch.tensor([0], device=device)}
    options |= {"beta": beta, "use_qk_l2norm_in_kernel": True}
    call = partial(wrap(function), q.requires_grad_(trains), k, v, g, **options)
    return (lambda: torch.autograd.grad(call()[0], q, v)) if trains else call


def list_cases() -> dict[str, Callable[[torch.device], Call]]:
    both, few, all_counts = ("forward", "step"), (1, 26), (1, 26, 256)
    modules = {
        "fused": (fused, both, all_counts),
        "in backward": (partial(fused, in_backward=True), ["step"], all_counts),
        "dense gradients": (unfused, both, all_counts),
        "sparse gradients": (partial(unfused, sparse=True), ["step"], all_counts),
        "host": (partial(fused, kind="HostTable"), both, few),
        "virtual": (partial(fused, kind="VirtualTable"), both, few),
        "quantized": (quantized, ["forward"], all_counts),
        "FBGEMM training": (partial(adapter, kind="training"), both, all_counts),
        "FBGEMM dense": (partial(adapter, kind="dense"), both, few),
        "FBGEMM inference": (partial(adapter, kind="inference"), ["forward"], few),
    }
    cases = {
        f"{name} {call} x{count}": partial(lookup, build, count, call == "step")
        for name, (build, calls, counts) in modules.items()
        for call in calls
        for count in counts
    }
    cases |= {"sample": sample, "softmax": softmax}
    for form in ("decode", "decode in place", "prefill", "training"):
        cases[f"delta rule {form}"] = partial(delta, form)
    compiled = (
        *("fused forward x26", "fused step x26", "fused step x256", "dense gradients step x26"),
        *("quantized forward x26", "sample", "delta rule decode in place"),
    )
    eager = {name: partial(case, wrap=lambda call: call) for name, case in cases.items()}
    return eager | {f"compiled {n}": partial(cases[n], wrap=torch.compile) for n in compiled}


CASES = list_cases()


def seconds_per_call(call: Call, repeats: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    call()  # the other process has had the caches
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def work(checkout: Path, device: torch.device) -> None:
    """Answers each line with the time of one turn. A name builds that case, and a blank repeats."""
    import kernelgen

    if not Path(kernelgen.__file__).is_relative_to(checkout / "src"):
        sys.exit(f"{checkout} has no src/kernelgen")
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # compilers may print
    cores = os.sched_getaffinity(0)
    for name in map(str.strip, sys.stdin):
        if name:
            torch.manual_seed(0)
            torch.set_grad_enabled(True)
            if name.startswith("compiled"):
                torch.compiler.reset()
            call = CASES[name](device)
            seconds_per_call(call, 3, device)
            repeats = max(3, round(TURN_SECONDS / seconds_per_call(call, 3, device)))
        os.sched_setaffinity(0, [max(cores)])  # cores differ in speed, so both workers use one
        print(seconds_per_call(call, repeats, device), file=answers, flush=True)
        os.sched_setaffinity(0, cores)


def start_worker(checkout: Path, device: torch.device) -> subprocess.Popen:
    # Inductor's cache goes by an operator's name, which two checkouts may define differently.
    digest = hashlib.sha256(bytes(checkout)).hexdigest()[:12]
    inductor = Path(tempfile.gettempdir()) / f"kernelgen-inductor-{os.getuid()}-{digest}"
    places = {"PYTHONPATH": str(checkout / "src"), "TORCHINDUCTOR_CACHE_DIR": str(inductor)}
    return subprocess.Popen(
        [sys.executable, "-m", __spec__.name, "--worker", checkout, "--device", str(device)],
        cwd=ROOT,
        env=os.environ | places | {"PYTHONHASHSEED": "0"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def take_turn(workers: list[subprocess.Popen], name: str = "") -> list[float]:
    """In µs. The workers run at once."""
    for worker in workers:
        print(name, file=worker.stdin, flush=True)
    answers = [worker.stdout.readline() for worker in workers]
    if not all(answers):
        sys.exit("a worker stopped, at the call after the last one above")
    return [1e6 * float(answer) for answer in answers]


def measure(workers: list[subprocess.Popen], name: str) -> list[float]:
    """Builds the case anew, and gives each worker's median turn."""
    take_turn(workers, name)
    times = {worker: [] for worker in workers}
    for number in range(TURNS):
        for worker in workers[:: 1 if number % 2 else -1]:
            times[worker] += take_turn([worker])
    return [statistics.median(own) for own in times.values()]


def report(checkouts: list[Path], names: list[str], device: torch.device, rounds: int) -> None:
    print(f"{describe(device)}. Times are in µs, and x26 means 26 tables.\n")
    print_header("Call", "This checkout", *(["The other", "This / other"] if checkouts[1:] else []))
    ratios = {}
    with ExitStack() as stack:
        workers = [stack.enter_context(start_worker(each, device)) for each in checkouts]
        for name in names:
            # Where a build's objects land in memory can cost it a fifth, so the best one counts.
            builds = [measure(workers, name) for _ in range(rounds)]
            cells = [min(own) for own in zip(*builds, strict=True)]
            if len(cells) == 2:
                ratios[name] = cells[0] / cells[1]
                cells.append(f"{ratios[name]:.2f}")
            print_row(name, *cells)
    if ratios:
        slower = [name for name, ratio in ratios.items() if ratio > 1.05]
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}")
        print(f"More than 5% slower: {', '.join(slower) or 'none'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, help="another checkout, to time in turn with this")
    parser.add_argument("--only", default="", help="a regular expression that picks the calls")
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument("--rounds", type=int, default=4, help="how often each call is built")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker, options.device)
    names = [name for name in CASES if re.search(options.only, name)]
    if not names:
        parser.error(f"no call matches {options.only!r}")
    checkouts = [ROOT, *([options.against.resolve()] if options.against else [])]
    report(checkouts, names, options.device, options.rounds)


if __name__ == "__main__":
    main()
