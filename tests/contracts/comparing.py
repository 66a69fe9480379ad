"""Compares nested results bit for bit."""

from collections.abc import Mapping

import torch


def snapshot(value, path=""):
    """A copy of everything in nested mappings and lists, by its path, that `==` can compare."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu()
        return {path: (dense.dtype, dense.shape, _bytes_of(dense))}
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {at: x for key, part in items for at, x in snapshot(part, f"{path}/{key}").items()}
    return {path: value}


def _bytes_of(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
    return flat.view(torch.uint8).numpy().tobytes()


def differences(found, expected):
    """The paths at which two snapshots differ."""
    return [at for at in found | expected if found.get(at, ...) != expected.get(at, ...)]


def assert_same_state(found, expected):
    assert expected, "there is nothing to compare"
    assert not (paths := differences(found, expected)), f"these differ: {paths}"


def assert_same_bits(found, expected):
    assert_same_state(snapshot(found), snapshot(expected))
