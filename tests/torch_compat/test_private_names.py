"""Each private name of torch that kernelgen uses still does what `torch_compat` says it does."""

import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.flop_counter import FlopCounterMode

from kernelgen.torch_compat import (
    amp,
    autograd,
    cuda,
    modules,
    nested,
    storage,
    subclasses,
    tracing,
)
from kernelgen.torch_compat.optimizers import BareOptimizer

aten = torch.ops.aten


def test_every_tracer_is_noticed():
    seen = []

    def function(x):
        seen.append(tracing.is_tracing())
        return x + 1

    x = torch.ones(1)
    function(x)
    with torch.device("cpu"):
        function(x)
    assert seen == [False, False]
    torch.compile(function, backend="eager", fullgraph=True)(x)
    make_fx(function)(x)
    make_fx(function, pre_dispatch=True)(x)
    with FlopCounterMode(display=False):
        function(x)
    assert seen[2:] == [True] * 4
    with pytest.raises(RuntimeError, match=r"jit\.trace"):
        torch.jit.trace(function, x)


def test_only_a_tracer_that_records_is_refused():
    def function(x):
        tracing.refuse_tracing("this")
        return x

    with FlopCounterMode(display=False):
        function(None)
    for options in ({}, {"pre_dispatch": True}):
        with pytest.raises(RuntimeError, match="this cannot be traced"):
            make_fx(function, **options)(torch.ones(1))
    with FakeTensorMode(), pytest.raises(RuntimeError, match="this cannot be traced"):
        function(None)


@pytest.mark.parametrize("strict", [False, True])
def test_export_is_told_from_compile(strict):
    class Flag(nn.Module):
        def forward(self, x):
            return x + tracing.is_exporting()

    x = torch.zeros(1)
    assert torch.compile(Flag(), backend="eager", fullgraph=True)(x) == 0
    assert torch.export.export(Flag(), (x,), strict=strict).module()(x) == 1


def test_a_dynamic_int_is_an_input_of_the_graph():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def add(x, number):
        return x + number

    assert [add(torch.zeros(()), tracing.dynamic_int(n)).item() for n in (2, 3)] == [2, 3]
    assert len(graphs) == 1


def test_streams_and_devices_as_numbers(hardware):
    if hardware.type != "cuda":
        pytest.skip("no GPU")
    device, stream = torch.empty(0, device=hardware).device, torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert cuda.stream_handle_getter(device)() == stream.cuda_stream
    assert cuda.device_index_getter()() == torch.cuda.current_device()


def test_versions():
    tensor = torch.zeros(1)
    autograd.mark_written((tensor,))
    assert autograd.version_of(tensor) == 1
    assert autograd.version_of(tensor.add_(1)) == 2
    with torch.inference_mode():
        autograd.mark_written((torch.zeros(1),))  # it has no version, and that is no error


def test_the_state_of_a_backward_pass():
    events = []

    class Watch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            events.append((autograd.backward_id(), autograd.backward_keeps_graph()))
            autograd.after_backward(lambda: events.append(x.grad.item()))
            return gradient

    x = torch.zeros((), requires_grad=True)
    y = autograd.applier(Watch)(x)
    y.backward(retain_graph=True)
    y.backward()
    (first, kept), after_first, (second, kept_again), after_second = events
    assert first != second
    assert (kept, kept_again, after_first, after_second) == (True, False, 1, 2)
    with pytest.raises(RuntimeError, match="setup_context"):
        torch.func.grad(autograd.applier(Watch))(x)


def test_a_backward_pass_to_chosen_inputs_is_told_apart():
    x, found = torch.zeros((), requires_grad=True), []
    y = x + 1
    y.register_hook(lambda _: found.append(autograd.backward_reaches_every_leaf()))
    torch.autograd.grad(y, x)
    y.backward(inputs=[x])
    y.backward()
    assert found == [False, False, True]


def test_a_backward_pass_that_fails_drops_its_callbacks():
    def hook(_):
        def callback():
            raise AssertionError

        queued.append(weakref.ref(callback))
        autograd.after_backward(callback)
        del callback
        raise ValueError

    queued, x = [], torch.zeros((), requires_grad=True)
    x.register_hook(hook)
    with pytest.raises(ValueError):
        (x + 1).backward()
    assert queued[0]() is None


def test_gradient_hooks_are_listed():
    x = torch.zeros(1, requires_grad=True)
    assert autograd.gradient_hooks(x) == []
    with x.register_hook(abs), x.register_post_accumulate_grad_hook(print):
        assert autograd.gradient_hooks(x) == [abs, print]
    assert autograd.gradient_hooks(x) == []


def test_a_scaler_is_in_use_from_its_first_loss_until_it_is_dropped():
    class Grandchild(torch.cpu.amp.GradScaler):
        pass

    earlier = Grandchild()
    earlier.scale(torch.ones(()))
    amp.watch_scalers.cache_clear()
    amp.watch_scalers()
    assert amp.is_scaler_in_use()
    del earlier
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    assert not amp.is_scaler_in_use() and amp.current_scale(scaler) is None
    scaler.scale(torch.ones(()))
    assert amp.is_scaler_in_use() and amp.current_scale(scaler) == 8
    for overflowed in (1.0, 0.0):
        amp.report_overflow(scaler, print, torch.tensor(overflowed))
    scaler.update()
    assert scaler.get_scale() == 4


def test_a_storing_module_is_given_its_moves_saves_and_loads():
    class Own(modules.StoringModule):
        def convert_tensors(self, convert):
            calls.append(convert(torch.zeros(0)).dtype)

        def save_tensors(self, saved, prefix, keep_vars):
            saved[prefix + "x"] = 1

        def load_tensors(self, loading):
            calls.append((loading.saved.pop("0.x"), loading.prefix, loading.assigns))
            loading.missing.append("y")
            loading.load_rest()

    calls, model = [], nn.Sequential(Own())
    assert not modules.has_load_hooks(model[0])
    model[0].register_load_state_dict_pre_hook(lambda *_: calls.append("hook"))
    assert modules.has_load_hooks(model[0])
    result = model.half().load_state_dict(model.state_dict() | {"0.z": 2}, False, assign=True)
    assert calls == [torch.float16, "hook", (1, "0.", True)]
    assert result == (["y"], ["0.z"])


def test_every_replaced_parameter_is_reported():
    module, changes = nn.Linear(1, 1), []
    modules.watch_parameters(module, lambda: changes.append(modules.parameters_of(module)["bias"]))
    module.bias = first = nn.Parameter(torch.zeros(1))
    second = torch.ones(1)
    torch.func.functional_call(module, {"bias": second}, torch.ones(1))
    assert list(map(id, changes)) == list(map(id, (first, second, first)))
    assert pickle.loads(pickle.dumps(module)).bias == 0


def test_every_replaced_buffer_is_reported():
    module, changes = nn.BatchNorm1d(1), []
    modules.watch_buffers(module, lambda: changes.append(modules.buffers_of(module)["running_var"]))
    module.running_var = replacement = torch.zeros(1)
    assert list(map(id, changes)) == [id(replacement)]


def test_a_view_is_pickled_alone():
    parameter = nn.Parameter(torch.arange(1e5)[5:7])
    modules.pickle_alone(parameter)
    assert len(data := pickle.dumps(parameter)) < 1000
    assert pickle.loads(data).tolist() == [5, 6]


def test_a_slice_has_its_own_storage_and_outlives_a_move_of_the_whole(hardware):
    flat = storage.sliceable(torch.arange(1e6, device=hardware))
    part = storage.with_own_storage(flat[2:6].view(2, 2))
    assert (part.data_ptr(), part.untyped_storage().nbytes()) == (flat[2].data_ptr(), 16)
    flat.share_memory_()
    del flat
    gc.collect()
    assert part.tolist() == [[2, 3], [4, 5]]
    empty = [storage.with_own_storage(part[:0]) for _ in range(2)]
    assert len({each.untyped_storage().data_ptr() for each in empty}) == 2


def test_a_wrapper_meets_the_operators_of_clipping_and_scaling():
    class Wrapper(subclasses.WrapperTensor):
        @classmethod
        def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
            seen.append(operator.overloadpacket)
            return [torch.ones(())] if operator.overloadpacket is aten._foreach_norm else None

    seen, parameter = [], nn.Parameter(torch.zeros(2))
    parameter.grad = Wrapper.of_shape((2,), torch.float32, torch.device("cpu"))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD([parameter]))
    nn.utils.clip_grad_norm_([parameter], 1.0)
    assert seen == [amp.UNSCALE, aten._foreach_norm, aten._foreach_mul_]


def test_pure_operators_are_told_from_writes_views_and_collectives():
    others = aten.add_.Tensor, aten.add.out, aten.view.default, torch.ops.c10d.allreduce_.default
    assert subclasses.is_pure(aten.add.Tensor)
    assert not any(map(subclasses.is_pure, others))


def test_autograd_shows_its_inputs_to_a_subclass():
    class Watched(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            seen.append(function)
            with subclasses.without_overrides():
                return function(*arguments, **keywords or {})

    seen, x = [], Watched(torch.zeros(()))
    (x + 1).backward(inputs=[x])
    torch.autograd.grad(x + 1, x)
    assert {torch.autograd.backward, torch.autograd.grad} <= set(seen)


def test_a_bare_optimizer_runs_torchs_hooks_and_suits_a_scaler():
    class Bare(BareOptimizer):
        def __init__(self):
            self.param_groups = [{"params": []}]
            self.initialise({})

        def update(self):
            calls.append("update")

        def checkpoint(self):
            return {"a": 1}

        def restore(self, state_dict):
            calls.append(state_dict)

    calls, optimizer = [], Bare()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)  # it has no gradient
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        optimizer.idle_global_hooks = 0
        optimizer.step()
    optimizer.register_step_pre_hook(lambda *_: calls.append("own"))
    assert optimizer.step(lambda: 5) == 5
    optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"b": 2})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved | {"c": 3})
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["update", "update", "global", "own", "update", {"a": 1, "b": 2, "c": 3}]


def test_what_is_only_inlined_or_never_compiled():
    graphs, seen = [], []

    @tracing.only_inlined
    def inlined(x):
        return x + 1

    @tracing.never_compiled
    def eager(x):
        seen.append(torch.compiler.is_compiling())
        return x + 1

    def run(function):
        backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
        return torch.compile(function, backend=backend)(torch.zeros(()))

    uncompiled = torch.compiler.disable(lambda x: inlined(x), recursive=False)
    assert run(lambda x: uncompiled(x)) == 1
    assert run(lambda x: eager(x)) == 1
    assert (graphs, seen) == ([], [False])
    assert run(lambda x: inlined(x)) == 1
    assert len(graphs) == 1


def test_the_compiler_is_told_from_the_program_that_it_runs():
    def backend(graph, _):
        seen.append(tracing.is_inside_compiler())
        return lambda *inputs: seen.append(tracing.is_inside_compiler()) or graph(*inputs)

    seen = []
    torch.compile(lambda x: x + 1, backend=backend)(torch.zeros(()))
    assert seen == [True, False]


def test_a_jagged_tensor_gives_its_parts_and_its_known_lengths():
    values, offsets, lengths = torch.arange(5), torch.tensor([0, 2, 5]), torch.tensor([1, 2])
    jagged = torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=2, max_seqlen=3)
    holed = torch.nested.nested_tensor_from_jagged(values, offsets, lengths)
    torch.testing.assert_close(nested.jagged_parts(jagged), (values, offsets, None))
    torch.testing.assert_close(nested.jagged_parts(holed), (values, offsets, lengths))
    assert nested.jagged_parts(values) is None
    like = nested.jagged_like(jagged, torch.zeros(5, 4))
    assert (like.shape[:2], like._maybe_min_seqlen, like._maybe_max_seqlen) == (jagged.shape, 2, 3)
