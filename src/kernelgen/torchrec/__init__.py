"""Sharders that make TorchRec's `DistributedModelParallel` run kernelgen's kernels."""

from importlib.util import find_spec

if find_spec("torchrec") is None:
    raise ImportError("kernelgen.torchrec needs TorchRec: pip install 'kernelgen[torchrec]'")

from kernelgen.torchrec.defaults import get_default_sharders, get_inference_sharders
from kernelgen.torchrec.lookups import local_modules
from kernelgen.torchrec.planner import EmbeddingEnumerator, EmbeddingShardingPlanner
from kernelgen.torchrec.quantized_sharders import (
    QuantEmbeddingBagCollectionSharder,
    QuantEmbeddingCollectionSharder,
)
from kernelgen.torchrec.rebind import UnsupportedTorchRec
from kernelgen.torchrec.sharders import (
    EmbeddingBagCollectionSharder,
    EmbeddingCollectionSharder,
)

__all__ = [
    "EmbeddingBagCollectionSharder",
    "EmbeddingCollectionSharder",
    "EmbeddingEnumerator",
    "EmbeddingShardingPlanner",
    "QuantEmbeddingBagCollectionSharder",
    "QuantEmbeddingCollectionSharder",
    "UnsupportedTorchRec",
    "get_default_sharders",
    "get_inference_sharders",
    "local_modules",
]
