"""Times what each form of input adds to a small lookup with flat ids and offsets, in µs.

    python -m benchmarks.input_forms

Calls take turns, and each time is the least of many, so that a busy machine changes little.
`benchmarks.small_calls --against` compares the flat form with another checkout's.
"""

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import nn

from benchmarks.timing import default_device, describe, print_header, print_row
from kernelgen import EmbeddingBags, Table, optim
from kernelgen.quantized import quantize

ROWS, DIM, SAMPLES, BAG = 1000, 16, 16, 2
ROUNDS, CALLS = 150, 10

Call = Callable[[], object]


def forms_for(module: nn.Module, device: torch.device) -> dict[str, Call]:
    names = list(module.feature_names)
    grid = torch.randint(ROWS, (len(names), SAMPLES, BAG), device=device)
    ids, offsets = grid.flatten(), torch.arange(0, grid.numel() + 1, BAG, device=device)
    own_offsets = offsets[: SAMPLES + 1]
    nested = [torch.nested.nested_tensor_from_jagged(x.flatten(), own_offsets) for x in grid]
    forms = {
        "flat": partial(module, ids, offsets),
        "`lengths`": partial(module, ids, lengths=offsets.diff()),
        "dict of `[B, L]`": partial(module, dict(zip(names, grid, strict=True))),
        "dict of nested": partial(module, dict(zip(names, nested, strict=True))),
        "flat, `by_name=True`": partial(module, ids, offsets, by_name=True),
    }
    if find_spec("torchrec"):
        keyed = partial(import_module("torchrec").KeyedJaggedTensor, values=ids, offsets=offsets)
        forms["`KeyedJaggedTensor` with offsets"] = partial(module, keyed(names))
        if len(names) > 1:
            forms["the same in another order"] = partial(module, keyed(names[::-1]))
    if len(names) > 1:
        widths = [DIM] * len(names)
        forms["flat, then torch's `split`"] = lambda: module(ids, offsets).split(widths, 1)
    else:
        forms |= {"`[B, L]`": partial(module, grid[0]), "nested": partial(module, nested[0])}
    return forms


def least_times(calls: dict[str, Call], device: torch.device) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            torch.get_device_module(device).synchronize()
            times[name].append(timeit.timeit(call, number=CALLS))
    return {name: 1e6 * min(own) / CALLS for name, own in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, nargs="+", default=[default_device()])
    for device in parser.parse_args().device:
        measure(device)


def measure(device: torch.device) -> None:
    columns = {}
    for count, pooling in ((1, "sum"), (1, "none"), (26, "sum")):
        bags = EmbeddingBags([Table(ROWS, DIM) for _ in range(count)], pooling, device)
        optimizer = optim.SGD(bags)
        columns[f"{count}, {pooling}"] = least_times(forms_for(bags, device), device)
        if pooling == "sum":
            columns[f"{count}, int8"] = least_times(forms_for(quantize(bags), device), device)
        del optimizer
    print(describe(device))
    print_header("Form", *columns)
    print_row("flat", *(times["flat"] for times in columns.values()))
    for form in list({form: None for times in columns.values() for form in times})[1:]:
        extra = (f"{x[form] - x['flat']:+.1f}" if form in x else "" for x in columns.values())
        print_row(form, *extra)


if __name__ == "__main__":
    main()
