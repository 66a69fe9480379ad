#!/usr/bin/env bash
# The libraries that tests/contracts/test_checkpoint_libraries.py saves and resumes with.
set -euo pipefail
python -m pip install -q accelerate==1.16.0 lightning==2.6.6 safetensors transformers==5.17.0
