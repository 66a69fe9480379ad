#!/usr/bin/env bash
# The peer of the differential tests, and TorchRec. Its own requirements name FBGEMM's CUDA build,
# so they are listed here instead.
set -euo pipefail
python -m pip install --quiet --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
python -m pip install --quiet pyre-extensions tensordict torchmetrics==1.0.3 tqdm
