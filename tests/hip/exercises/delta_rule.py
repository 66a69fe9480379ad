"""The compiled kernels. HIP's chunked ones are Triton, which places their barriers itself."""

from kernelgen.delta_rule import fused_recurrent_gated_delta_rule
from tests.delta_rule import test_convolution, test_decoding, test_forward, test_pool


def exercise(device):
    rule, kind = fused_recurrent_gated_delta_rule, test_forward.FP32
    test_forward.test_packed_sequences_with_grouped_heads(device, rule, kind)
    test_forward.test_strided_inputs_among_nans(device, rule, kind, "misaligned")
    test_pool.test_padding_changes_nothing_and_gives_zeros(device)
    test_pool.test_draft_tokens_in_a_pool_with_gaps(device, margin=4)
    test_convolution.test_outputs_windows_and_gradients(device, [2, 0, 70])
    test_decoding.test_the_whole_layer(device, [3, 0, 1])
