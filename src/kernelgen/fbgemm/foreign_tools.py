"""Stops those of FBGEMM's and TorchRec's tools that would pass over our modules, or break them.

They test for FBGEMM's classes and have no hook. But each walks the model before it changes it, so
the walk is refused when it reaches one of our modules.
"""

from kernelgen.torch_compat.walks import Walker, walker

_TOOLS: dict[Walker | None, tuple[str, str]] = {
    ("fbgemm_gpu.split_embedding_inference_converter", "_process_split_embs"): (
        "FBGEMM's SplitEmbInferenceConverter",
        "Use the one in kernelgen.fbgemm",
    ),
    ("torchrec.distributed.utils", "_find_sharded_modules"): (
        "TorchRec's EmbeddingQuantizationUtils",
        "Shard a model whose tables have the new data_type, and load this one's state dict into it",
    ),
    ("torchrec.inference.modules", "get_table_to_weights_from_tbe"): (
        "TorchRec's get_table_to_weights_from_tbe",
        "Call the module's split_embedding_weights()",
    ),
    ("torchrec.inference.modules", "assign_weights_to_tbe"): (
        "TorchRec's assign_weights_to_tbe",
        "Call the module's assign_embedding_weights()",
    ),
}


def refuse_foreign_tools() -> None:
    """A module calls this from its own `named_children` or `named_modules`."""
    if (key := walker()) in _TOOLS:
        tool, advice = _TOOLS[key]
        raise NotImplementedError(f"{tool} cannot work on kernelgen's modules. {advice}")
