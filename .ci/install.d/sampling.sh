#!/bin/bash
# The sampling tests generate text with distilgpt2. Fetching it here makes a failure loud: the tests
# themselves would only skip.
set -euo pipefail

python -m pip install -q transformers
HF_HUB_DISABLE_PROGRESS_BARS=1 python -c '
from huggingface_hub import snapshot_download
snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "merges.txt", "*.safetensors"])'
