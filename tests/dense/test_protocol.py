"""Dense parameters and tables in one optimizer, among torch's own tools."""

import copy
import io
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from kernelgen import EmbeddingBags, Table, optim, spec
from tests.dense import rig


class Model(nn.Module):
    """Every batch has every row, so that torch's dense rule is right for the tables too."""

    def __init__(self, device, dtype=torch.float32):
        super().__init__()
        self.bags = EmbeddingBags([Table(3, 8, "user"), Table(3, 4, "item")], device=device)
        self.head = nn.Linear(12, 5, device=device, dtype=dtype)
        self.ids = torch.arange(6, device=device) % 3
        self.offsets = torch.arange(7, device=device)

    def forward(self, _=None):
        pooled = self.bags(self.ids, self.offsets).to(self.head.weight.dtype)
        return self.head(pooled).float().sin().sum()

    def groups(self):
        """Each has a table and a dense parameter."""
        user, item = self.bags.parameters()
        first = {"params": [self.head.weight, user], "weight_decay": 0.1}
        return [first, {"params": [item, self.head.bias], "lr": 0.03, "weight_decay": 0.0}]


def train(model, optimizer, steps=1):
    for _ in range(steps):
        model(0).backward()  # on a GPU, torch 2.11's FSDP2 fails without an argument
        optimizer.step()
        optimizer.zero_grad()


def beside_torch(device, **options):
    model = Model(device)
    twin = copy.deepcopy(model)
    theirs = torch.optim.AdamW(twin.groups(), lr=0.1, **options)
    return (model, optim.Adam(model.groups(), lr=0.1, **options)), (twin, theirs)


def assert_same_weights(runs, tolerance=2e-5):
    rig.assert_close(*(list(model.parameters()) for model, _ in runs), tolerance)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


def test_tables_and_dense_parameters_share_groups(device):
    runs = beside_torch(device)
    for run in runs:
        train(*run, steps=2)
    assert_same_weights(runs)
    assert runs[0][1].modules == [runs[0][0].bags]


def test_a_scheduler_cycles_the_rate_and_the_momentum(hardware):
    for model, optimizer in (runs := beside_torch(hardware)):
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=8)
        for _ in range(6):
            model().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            model.zero_grad()
            scheduler.step()
    assert_same_weights(runs)


@pytest.mark.parametrize("unscales_first", [False, True])
@pytest.mark.parametrize("has_tables", [False, True])
def test_a_scaler_unscales_and_skips_an_overflow(device, has_tables, unscales_first):
    model = Model(device)
    model.bags.requires_grad_(has_tables)
    twin = copy.deepcopy(model)
    train(twin, torch.optim.SGD(twin.parameters(), lr=0.1))
    optimizer, scaler = optim.SGD(model.parameters(), lr=0.1), torch.GradScaler(device.type, 1024)
    for poison in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(model()).backward()
        model.head.bias.grad[0] *= poison
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    rig.assert_close(model.parameters(), twin.parameters())
    assert (optimizer.step_count, scaler.get_scale()) == (1, 512)


@pytest.mark.parametrize("name", ["Adam", "LAMB"])
def test_a_graph_replays_steps_at_the_schedulers_rate(hardware, name):
    if hardware.type != "cuda":
        pytest.skip("graphs need a GPU")
    model = Model(hardware, torch.bfloat16)
    runs = [(m, getattr(optim, name)(m.groups(), seed=1)) for m in (model, copy.deepcopy(model))]
    schedulers = [lr_scheduler.ExponentialLR(optimizer, 0.5) for _, optimizer in runs]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for run in runs:
            train(*run)
    with torch.cuda.graph(graph, stream=stream):
        train(*runs[0])
    for _ in range(3):
        for scheduler in schedulers:
            scheduler.step()
        graph.replay()
        train(*runs[1])
    assert_same_weights(runs, tolerance=0)
    assert runs[0][1].step_count == 4


def test_a_resumed_or_copied_run_gives_the_same_bits(device):
    model = Model(device, torch.bfloat16)
    train(model, optimizer := optim.Adam(model.groups(), lr=0.1, seed=5))
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    fresh = Model(device, torch.bfloat16)
    resumed = fresh, optim.Adam(fresh.groups())
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    for run in (runs := [(model, optimizer), resumed, copy.deepcopy((model, optimizer))]):
        train(*run)
    assert_same_weights(runs[:2], tolerance=0)
    assert_same_weights(runs[1:], tolerance=0)


@pytest.mark.parametrize("fused", [False, True])
def test_a_run_of_torchs_adamw_goes_on(hardware, fused):
    twin = Model(hardware)
    theirs = torch.optim.AdamW(twin.groups(), lr=0.1, betas=(0.5, 0.8), eps=0.01, fused=fused)
    train(twin, theirs, steps=3)
    model = copy.deepcopy(twin)
    ours = optim.Adam(model.groups())
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    for run in (runs := [(model, ours), (twin, theirs)]):
        train(*run, steps=3)
    assert_same_weights(runs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda params: torch.optim.AdamW(params, amsgrad=True), "no amsgrad"),
        (lambda params: torch.optim.Adam(params, weight_decay=0.1), "added to the gradient"),
        (lambda params: torch.optim.AdamW(params[:1]), r"\[1\] dense parameters, not \[2\]"),
        (lambda params: optim.Adam(params[::-1]), "shape"),
        (lambda params: optim.SGD(params), "of SGD, not Adam"),
    ],
)
def test_a_checkpoint_that_does_not_fit_loads_nothing(make, message):
    params = rig.parameters("cpu", [(3,), (4,)])
    rig.give_gradients(params)
    (other := make(params)).step()
    optimizer = optim.Adam(params, lr=0.5)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(other.state_dict())
    assert (optimizer.step_count, optimizer.param_groups[0]["lr"]) == (0, 0.5)
    assert not any(each["momentum1"].any() for each in optimizer.state.values())


def test_parameters_may_be_added_thawed_and_moved(hardware):
    ours = rig.parameters("cpu", [(5,), (6,), (7,)])
    others = rig.twins(ours)
    ours[1].requires_grad = others[1].requires_grad = False
    pair = optim.Adam(ours[:2], lr=0.1), torch.optim.Adam(others[:2], lr=0.1)

    def step(places):
        rig.give_gradients(ours[places], others[places])
        for optimizer in pair:
            optimizer.step()
            optimizer.zero_grad()

    step(slice(1))
    assert [*map(id, pair[0].state)] == [id(ours[0])]  # a frozen one costs no memory
    ours[1].requires_grad = others[1].requires_grad = True
    step(slice(2))
    for optimizer, params in zip(pair, (ours, others), strict=True):
        optimizer.add_param_group({"params": params[2], "lr": 0.3})
    step(slice(3))
    for each in ours:
        each.data = each.data.to(hardware, copy=True)
    step(slice(3))
    rig.assert_close(ours, others)


def test_a_load_is_kept_by_a_parameter_that_returns_to_its_address():
    ours = rig.parameters("cpu", [(4, 6)])
    rig.give_gradients(ours)
    optimizer, home = optim.MomentumSGD(ours, lr=1), ours[0].data
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.step()
    ours[0].data = home.t().contiguous().t()
    optimizer.load_state_dict(saved)
    ours[0].data, expected = home, home - ours[0].grad
    optimizer.step()
    rig.assert_close(ours, [expected])


def test_a_bad_id_blocks_the_dense_parameters_too(device):
    model = Model(device)
    optimizer, before = optim.SGD(model.parameters()), rig.twins(model.parameters())
    model.ids[0] = 777
    with pytest.raises(IndexError, match="777"):
        train(model, optimizer)
        model.bags.check()
    rig.assert_equal(model.parameters(), before)


def pair_of_adams(shapes=((3, 4), (5,))):
    ours = rig.parameters("cpu", shapes)
    others = rig.twins(ours)
    kinds = (optim.Adam, ours), (torch.optim.Adam, others)
    return ours, others, [kind([{"params": p} for p in params], lr=0.1) for kind, params in kinds]


def step_both(ours, others, pair):
    rig.give_gradients(ours, others)
    for optimizer in pair:
        optimizer.step()


def zero_a_moment(optimizer, parameter):
    state = optimizer.state[parameter]
    state["momentum1" if "momentum1" in state else "exp_avg"] = torch.zeros_like(parameter)


@pytest.mark.parametrize(
    "change",
    [
        zero_a_moment,
        lambda optimizer, _: optimizer.state.clear(),
        lambda optimizer, _: setattr(optimizer, "state", defaultdict(dict)),
        lambda optimizer, p: optimizer.state.pop(p),
        lambda optimizer, p: optimizer.state.update({p: {}}),
        lambda optimizer, p: optimizer.state.update({p: optimizer.state.pop(p)}),
    ],
)
def test_a_change_to_the_state_acts_as_in_torch(change):
    ours, others, pair = run = pair_of_adams()
    step_both(*run)
    for optimizer, params in zip(pair, (ours, others), strict=True):
        change(optimizer, params[0])
    step_both(*run)
    rig.assert_close(ours, others)


def test_a_change_to_the_state_that_cannot_act_is_refused():
    model = Model("cpu")
    train(model, optimizer := optim.Adam(model.parameters()))
    with pytest.raises(KeyError, match="no state 'exp_avg'"):
        optimizer.state[model.head.bias]["exp_avg"] = torch.zeros(5)
    with pytest.raises(ValueError, match=r"shape \[5\], not \[1\]"):
        optimizer.state[model.head.bias]["momentum1"] = torch.zeros(1)
    with pytest.raises(TypeError, match="a table's states cannot be dropped"):
        optimizer.state.clear()
    assert optimizer.state[model.head.bias]["momentum1"].all()


def test_a_group_that_sits_out_keeps_its_states():
    ours, others, pair = run = pair_of_adams()
    step_both(*run)
    resting = [optimizer.param_groups.pop() for optimizer in pair]
    step_both(*run)
    for optimizer, group in zip(pair, resting, strict=True):
        optimizer.param_groups.append(group)
    step_both(*run)
    rig.assert_close(ours, others)


def test_groups_may_give_a_decay_that_the_constructor_does_not():
    model = Model("cpu")
    kinds = (optim.SGD, model), (torch.optim.SGD, copy.deepcopy(model))
    runs = [(each, kind(each.groups(), lr=0.1)) for kind, each in kinds]
    runs[0] = copy.deepcopy(runs[0])
    for run in runs:
        train(*run, steps=2)
    assert_same_weights(runs)


def test_defaults_make_a_like_optimizer():
    defaults = optim.Adam([vector()], betas=(0.5, 0.6)).defaults
    assert optim.Adam([vector()], **defaults).param_groups[0]["betas"] == (0.5, 0.6)
    with pytest.raises(TypeError, match="either betas"):
        optim.Adam([vector()], **defaults | {"betas": (0.5, 0.7)})


def test_a_scheduler_cycles_the_momentum_of_combined_optimizers():
    ours, others, pair = run = pair_of_adams()
    pair[0] = optim.Combined(optim.Adam(ours[:1]), torch.optim.Adam(ours[1:]))
    schedulers = [lr_scheduler.OneCycleLR(each, 0.1, total_steps=8) for each in pair]
    for _ in range(4):
        step_both(*run)
        for scheduler in schedulers:
            scheduler.step()
    rig.assert_close(ours, others)


def test_a_compiled_function_may_step_and_clear():
    runs = beside_torch("cpu")

    @torch.compile(backend="eager")
    def finish():
        runs[0][1].step()
        runs[0][1].zero_grad()

    for _ in range(2):
        runs[0][0]().backward()
        finish()
    train(*runs[1], steps=2)
    assert_same_weights(runs)


def test_autograd_notices_a_step_before_its_backward():
    (weights,) = params = rig.parameters("cpu", [(3,)])
    rig.give_gradients(params)
    loss = weights.square().sum()
    optim.SGD(params).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def vector(dtype=torch.float32):
    return nn.Parameter(torch.ones(2, dtype=dtype))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: optim.Adam([]), ValueError, "empty parameter list"),
        (lambda: optim.Adam(nn.Linear(2, 2)), TypeError, r"model.parameters\(\)"),
        (lambda: optim.Adam({vector()}), TypeError, "no fixed order"),
        (lambda: optim.Adam([vector()] * 2), ValueError, "listed twice"),
        (lambda: optim.Adam([2 * vector()]), ValueError, "not a leaf"),
        (lambda: optim.Adam([("gain", vector(torch.float64))]), TypeError, "'gain'.*float64"),
        (lambda: optim.Adam([vector()], amsgrad=True), TypeError, "no option 'amsgrad'"),
        (lambda: optim.Adam([{"params": vector(), "maximize": True}]), TypeError, "'maximize'"),
        (lambda: optim.Adam([vector()], betas=(0.9, 1)), ValueError, "beta2 must be below 1"),
        (lambda: optim.Adam([vector()], in_backward=True), ValueError, "is for tables"),
        (lambda: optim.EMARowwiseAdagrad([vector()]), spec.SpecError, "cannot train a dense"),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_table_that_is_left_out_is_named():
    model = Model("cpu")
    with pytest.raises(ValueError, match="but not 'item'"):
        optim.Adam(model.groups()[:1])
