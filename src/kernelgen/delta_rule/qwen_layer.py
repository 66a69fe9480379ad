"""The forward pass of transformers' Qwen layers, with these kernels between the projections."""

from typing import Any

import torch
from torch import Tensor

from kernelgen.delta_rule.convolution import causal_conv1d
from kernelgen.delta_rule.decoding import fused_gdn_decode
from kernelgen.delta_rule.functions import chunk_gated_delta_rule
from kernelgen.genscript.operators.delta_rule.convolution import MAX_WIDTH
from kernelgen.rowwise import gated_rms_norm
from kernelgen.runtime.functions import wants_gradient

FEW_TOKENS = 8  # Up to so many, one launch that takes them in turn is quicker than three.
_SILU = ("silu", "swish")

# These are x, g, beta and z, as `fused_gdn_decode` takes them.
Projections = tuple[Tensor, Tensor, Tensor, Tensor]


def is_usual(layer: Any, cache: Any) -> bool:
    """The kernels lack some activations and widths, and keep no history for a cache to crop."""
    if cache is not None and cache.layers[layer.layer_idx].record_past:
        return False
    has_silu = layer.activation in _SILU and layer.norm.activation in _SILU
    return has_silu and layer.conv_kernel_size <= MAX_WIDTH


def project_apart(layer: Any, hidden: Tensor) -> Projections:
    """Qwen3.5 has a matrix for each."""
    x, z = layer.in_proj_qkv(hidden), layer.in_proj_z(hidden)
    return x, layer.in_proj_a(hidden), layer.in_proj_b(hidden), _by_head(z, layer.head_v_dim)


def project_together(layer: Any, hidden: Tensor) -> Projections:
    """Qwen3-Next has two matrices, in which all that belongs to a key head is side by side."""
    rows = (*hidden.shape[:2], layer.num_k_heads, -1)

    def pair(joined: Tensor) -> Tensor:
        return joined.view(*rows[:3], 2, -1).transpose(2, 3).flatten(3)

    vectors = layer.in_proj_qkvz(hidden).reshape(rows)
    qk, vz = vectors.tensor_split([2 * layer.head_k_dim], dim=3)
    v, z = pair(vz).unbind(2)
    beta, g = pair(layer.in_proj_ba(hidden).reshape(rows)).unbind(2)
    return torch.cat([pair(qk).flatten(2), v], dim=2), g, beta, _by_head(z, layer.head_v_dim)


def _by_head(vectors: Tensor, size: int) -> Tensor:
    return vectors.view(*vectors.shape[:2], -1, size)


def mix(layer: Any, projections: Projections, cache: Any, cu_seqlens: Tensor | None) -> Tensor:
    """What goes to the output projection. The layer's part of `cache` is brought up to date."""
    x, conv, norm = projections[0], layer.conv1d, layer.norm
    has_past = cache is not None and cache.has_previous_state(layer.layer_idx, state_idx=0)
    past = cache.layers[layer.layer_idx] if has_past else None
    if past is not None and x.shape[1] <= FEW_TOKENS:
        tensors = {
            "conv_weight": conv.weight.squeeze(1),
            "conv_bias": conv.bias,
            "A_log": layer.A_log,
            "dt_bias": layer.dt_bias,
            "norm_weight": norm.weight,
            "conv_pool": past.conv_states[0],
            "state_pool": past.recurrent_states[0],
        }
        is_plain = cu_seqlens is None and tensors["conv_pool"].dtype == x.dtype
        if is_plain and not wants_gradient((*projections, *tensors.values())):
            output = fused_gdn_decode(*projections, **tensors, norm_eps=norm.variance_epsilon)
            if hasattr(past, "increase_count"):  # Later releases count the tokens, one a call.
                for _ in range(x.shape[1]):
                    past.increase_count(0)
            return output
    return _mix_in_chunks(layer, projections, cache, past, cu_seqlens)


def _mix_in_chunks(
    layer: Any, projections: Projections, cache: Any, past: Any, cu_seqlens: Tensor | None
) -> Tensor:
    x, g, beta, z = projections
    window = state = None
    if past is not None:  # These are copies, since the cache changes before backward reads them.
        window, state = past.conv_states[0].clone(), past.recurrent_states[0].clone()
    weight, bias = layer.conv1d.weight.squeeze(1), layer.conv1d.bias
    mixed, _ = causal_conv1d(
        x, weight, bias, initial_state=window, activation="silu", cu_seqlens=cu_seqlens
    )
    q, k, v = torch.split(mixed, [layer.key_dim, layer.key_dim, layer.value_dim], dim=2)
    output, state = chunk_gated_delta_rule(
        _by_head(q, layer.head_k_dim),
        _by_head(k, layer.head_k_dim),
        _by_head(v, layer.head_v_dim),
        g,
        beta,
        initial_state=state,
        output_final_state=cache is not None,
        use_qk_l2norm_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        use_gate_in_kernel=True,
        A_log=layer.A_log,
        dt_bias=layer.dt_bias,
        cu_seqlens=cu_seqlens,
    )
    if cache is not None:
        cache.update_conv_state(x.mT, layer.layer_idx, conv_kernel_size=layer.conv_kernel_size)
        cache.update_recurrent_state(state, layer.layer_idx)
    normed: Tensor = gated_rms_norm(output, z, layer.norm.weight, layer.norm.variance_epsilon)
    return normed
