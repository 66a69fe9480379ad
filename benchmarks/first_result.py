"""Times a new row operator from its definition to its first gradient, with nothing cached.

python -m benchmarks.first_result
"""

import argparse
import os
import tempfile
import time

import torch

from benchmarks import timing
from kernelgen import spec


def gated_norm(x: spec.Rows, gate: spec.Rows, weight: spec.Columns) -> spec.Value:
    return x * spec.rsqrt(spec.mean(x * x) + 1e-6) * weight * gate * spec.sigmoid(gate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=timing.default_device())
    device = parser.parse_args().device
    shapes = (16, 4096), (16, 4096), (4096,)
    inputs = [torch.randn(each, device=device).bfloat16().requires_grad_() for each in shapes]
    with tempfile.TemporaryDirectory() as os.environ["KERNELGEN_CACHE_DIR"]:
        start = time.perf_counter()
        spec.rowwise(gated_norm)(*inputs).sum().backward()
        torch.get_device_module(device).synchronize()
        print(f"{timing.describe(device)}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
