"""What every function that is generated from a signature, and every binding, gets from its spec."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from kernelgen import delta_rule, sampling
from kernelgen.genscript.dtypes import FP32
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.operators.delta_rule import RULE, FaultCode, Recurrent
from kernelgen.genscript.operators.sampling import Sampler
from kernelgen.genscript.signatures import Call
from kernelgen.runtime import dispatch, kernel_cache
from kernelgen.runtime.loader import bind
from tests.delta_rule.oracle import assert_close, make_inputs, token_loop
from tests.processes import run_python

CPU = torch.device("cpu")
NO_FILTERS = {
    **dict.fromkeys(("temperature", "top_k", "top_p")),
    "logits": True,
    "shared_temperature": 1.0,
    "shared_top_k": 0,
    "shared_top_p": 1.0,
}


def decode(x):
    pool = x.new_ones(1, 2, 48, 48)
    output = delta_rule.fused_recurrent_gated_delta_rule_update(x, x, x, None, None, pool)
    return torch.cat([output.flatten(), pool.flatten()])


FUNCTIONS = {
    "sample": lambda x: sampling.sample(x.flatten(0, 2), temperature=0.0),
    "softmax": lambda x: sampling.softmax(x.flatten(0, 2)),
    "mask": lambda x: sampling.top_k_mask_logits(x.flatten(0, 2).double(), 3),
    "chunked": lambda x: delta_rule.chunk_gated_delta_rule(x, x, x, None, None)[0],
    "decode": decode,
    "state_pass": lambda x: delta_rule.chunk_gated_delta_rule_fwd_h(x, x, x)[1],
}
EVERY_FUNCTION = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def vectors(device, tokens=5):
    return torch.randn(1, tokens, 2, 48, device=device) / 8


@EVERY_FUNCTION
@pytest.mark.parametrize(
    "options",
    [{}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}],
    ids=str,
)
def test_a_trace_holds_the_kernel(hardware, function, options):
    kernel_cache.clear()  # so that nothing made during the trace can hide behind an earlier call
    traced, x = make_fx(function, **options)(vectors(hardware)), vectors(hardware)
    assert torch.equal(traced(x), function(x))


@EVERY_FUNCTION
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_jit_trace_is_refused(function):
    with pytest.raises(RuntimeError, match="cannot record kernelgen's kernels"):
        torch.jit.trace(function, vectors(CPU))


@EVERY_FUNCTION
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_any_length(hardware, function, strict):
    lengths = {"x": {1: torch.export.Dim("tokens", min=70)}}
    example, file = (vectors(hardware, 80),), io.BytesIO()
    program = torch.export.export(Calling(function), example, dynamic_shapes=lengths, strict=strict)
    torch.export.save(program, file)
    x = vectors(hardware, 131)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), function(x))


def test_importing_a_family_is_enough_to_load_its_programs(tmp_path):
    def both(x):
        return FUNCTIONS["sample"](x), FUNCTIONS["softmax"](x), FUNCTIONS["chunked"](x)

    x = vectors(CPU)
    torch.export.save(torch.export.export(Calling(both), (x,)), tmp_path / "program.pt2")
    torch.save((x, both(x)), tmp_path / "expected.pt")
    program = f"""
import torch, kernelgen.delta_rule, kernelgen.sampling
x, expected = torch.load("{tmp_path}/expected.pt")
print(all(map(torch.equal, torch.export.load("{tmp_path}/program.pt2").module()(x), expected)))
"""
    assert run_python("-c", program).split()[-1] == "True"


INPUTS = "q k v g beta A_log dt_bias cu_seqlens initial_state"
DRAW = (
    "values logits temperature shared_temperature top_k shared_top_k top_p shared_top_p "
    "min_p shared_min_p joint indices seed shared_seed offset shared_offset"
)
RELEASED = {
    **dict.fromkeys(("sampling_draw", "sampling_draw_with_valid", "sampling_strict_draw"), DRAW),
    "delta_rule": f"{INPUTS} scale normalize beta_limit v_first is_chunked keep_state",
    "delta_rule_trained": f"{INPUTS} scale normalize beta_limit v_first is_chunked keep_state",
    "delta_rule_update": f"{INPUTS} state_pool state_indices scale normalize beta_limit v_first",
    "delta_rule_state_pass": "k u cu_seqlens chunks v_first keep_values keep_state w g "
    "initial_state cu_seqlens_cpu chunk_size to_log2",
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_operator_keeps_its_parameters(name):
    schema = getattr(torch.ops.kernelgen, name).default._schema
    assert [each.name for each in schema.arguments] == RELEASED[name].split()


def test_gradients_are_the_same_under_a_mode_that_only_watches(hardware):
    x = vectors(hardware).requires_grad_()
    (expected,) = torch.autograd.grad(FUNCTIONS["chunked"](x).square().sum(), x)
    with FlopCounterMode(display=False):
        (found,) = torch.autograd.grad(FUNCTIONS["chunked"](x).square().sum(), x)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_kernel_without_a_backward_claims_no_gradient(is_compiled):
    kernel = bind(Sampler(FP32), CPU, "filter_to_fp32")

    def softmaxes(x):
        return kernel(values=x, mask=False, **NO_FILTERS), sampling.softmax(
            x, x[:, 0].exp() * 0 + 1
        )

    if is_compiled:
        softmaxes = torch.compile(softmaxes, backend="aot_eager", fullgraph=True)
    x = torch.randn(2, 8, requires_grad=True)
    for found in softmaxes(x):
        assert not found.requires_grad
        torch.testing.assert_close(found, x.softmax(1))


def test_autograd_notices_what_a_binding_writes():
    tokens, table = torch.zeros(2, dtype=torch.int64), torch.ones(3, requires_grad=True)
    loss = table[tokens].sum()
    absent = dict.fromkeys(("min_p", "valid", "indices", "seed", "offset"))
    bind(Sampler(FP32), CPU)(
        values=torch.tensor([[0.0, 0.0, 99.0]] * 2),
        tokens=tokens,
        **NO_FILTERS | absent,
        shared_min_p=0.0,
        joint=False,
        shared_seed=0,
        shared_offset=0,
    )
    assert tokens.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_plain_and_a_prepared_binding_check_limits_before_they_allocate():
    variant, x = Recurrent(FP32, 48, 40), torch.zeros(()).expand(1, 2**31, 2, 48)
    fault = dispatch.monitor_for(FaultCode).record(CPU).tensor
    fixed = {"fault": fault, "scale": 1.0, "beta_limit": 0.0, "normalize": False}
    varying = dict.fromkeys(each.name for each in variant.entries[0].varying_parameters)
    varying |= {"q": x, "k": x, "v": x[..., :40]}
    with pytest.raises(ValueError, match="tokens times heads can be up to"):
        bind(variant, CPU)(**varying, **fixed)
    with pytest.raises(ValueError, match="tokens times heads can be up to"):
        bind(variant, CPU, **fixed)(**varying)


def test_threads_that_come_first_together_bind_once_and_all_get_the_result():
    inputs, barrier = make_inputs(CPU, [2], sizes=(24, 8)), threading.Barrier(8, timeout=300)

    def call(_):
        barrier.wait()
        return delta_rule.fused_recurrent_gated_delta_rule(**inputs, output_final_state=True)

    kernel_cache.clear()
    with patch.object(dispatch, "load", wraps=dispatch.load) as load:
        with ThreadPoolExecutor(8) as threads:
            for found in threads.map(call, range(8)):
                assert_close(found, token_loop(**inputs), torch.float32)
        assert load.call_count == 1
        kernel_cache.clear()
        delta_rule.fused_recurrent_gated_delta_rule(**inputs)
        assert load.call_count == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parameters": (*RULE.parameters, "gamma")}, "has no argument 'gamma'"),
        ({"parameters": RULE.parameters[1:]}, "'q' must be a parameter or a result"),
        ({"results": RULE.results[1:]}, "'output' must be a parameter or a result"),
    ],
)
def test_a_signature_that_does_not_fit_its_entry_is_refused(change, message):
    with pytest.raises(SpecError, match=message):
        Call(replace(RULE, **change), Recurrent(FP32, 8, 8).entries[0])
