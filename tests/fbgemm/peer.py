"""The real FBGEMM under the names of `kernelgen.fbgemm`, and inputs for both."""

import warnings
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from kernelgen import fbgemm

pytest.importorskip("fbgemm_gpu")
_MODULES = [
    import_module(f"fbgemm_gpu.split_{name}")
    for name in (
        "embedding_configs",
        *(f"table_batched_embeddings_ops_{part}" for part in ("common", "training", "inference")),
    )
]
real = SimpleNamespace(**{name: value for m in _MODULES for name, value in vars(m).items()})


def twins(class_name, options):
    """Ours is given FBGEMM's own enums and option objects."""
    with warnings.catch_warnings(action="ignore"):
        return getattr(fbgemm, class_name)(**options), getattr(real, class_name)(**options)


def placed(library, shapes, device, location=None):
    on_cpu = device.type == "cpu"
    location = library.EmbeddingLocation[location or ("HOST" if on_cpu else "DEVICE")]
    return [(*shape, location, library.ComputeDevice(int(not on_cpu))) for shape in shapes]


def batch(id_counts, bag_counts, device, low=0):
    lengths = [torch.randint(5, (count,)) for count in bag_counts]
    ids = [
        torch.randint(low, n, (int(own.sum()),)) for n, own in zip(id_counts, lengths, strict=True)
    ]
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), torch.cat(lengths).cumsum(0)])
    return torch.cat(ids).to(device), offsets.to(device)


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(
        ours, theirs, rtol=tolerance, atol=tolerance / 5, check_dtype=False, check_device=False
    )
