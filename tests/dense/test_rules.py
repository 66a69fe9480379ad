"""What the kernels compute, on every backend."""

import pytest
import torch
from torch import nn

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, optim, spec
from tests.dense import rig
from tests.embedding.test_optimizers import OPTIONS

BETAS = {"betas": (0.8, 0.9), "weight_decay": 0.1}


# One of each schedule: elementwise, whole norms, a row's sums, and a row's state with no sum.
@pytest.mark.parametrize("name", ["Adam", "LAMB", "RowwiseAdagrad", "RowwiseBiasAdam"])
def test_each_schedule_matches_float64(device, name):
    rig.check_rule(name, device, **OPTIONS[name])


@pytest.mark.parametrize("name", ["LARS", "FTRL", "Lion", "RowwiseRMSprop"])
def test_rules_that_torch_lacks_match_float64(hardware, name):
    rig.check_rule(name, hardware, [*rig.SHAPES, (3, 70_001)], **OPTIONS[name])


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("SGD", torch.optim.SGD, {}),
        ("MomentumSGD", torch.optim.SGD, OPTIONS["MomentumSGD"]),
        ("Adagrad", torch.optim.Adagrad, OPTIONS["Adagrad"]),
        ("Adam", torch.optim.AdamW, BETAS),
        ("RMSprop", torch.optim.RMSprop, {}),
        ("RMSprop", torch.optim.RMSprop, OPTIONS["RMSprop"]),
        ("NAdam", torch.optim.NAdam, BETAS),
        ("NAdam", torch.optim.NAdam, {"momentum_decay": 0.0}),
        ("RAdam", torch.optim.RAdam, BETAS | {"decoupled_weight_decay": True}),
    ],
)
def test_matches_torch_optim(hardware, name, theirs, options):
    """Each parameter counts its own steps, and one with no gradient sits a step out."""
    ours = rig.parameters(hardware)
    others = rig.twins(ours, torch.float64)

    def groups(params):
        return [{"params": params[:3], "lr": 0.01}, {"params": params[3:]}]

    pair = [
        getattr(optim, name)(groups(ours), lr=0.05, **options),
        theirs(groups(others), lr=0.05, **options),
    ]
    for step in range(20):
        rig.give_gradients(ours, others)
        ours[step % 4].grad = others[step % 4].grad = None
        for optimizer in pair:
            optimizer.step()
    rig.assert_close(ours, others)


@spec.optimizer
class Standardised:
    """Its second round needs the first one's totals, and a row's sum lies between them."""

    lr: float = 0.5
    scale: spec.PerElement = spec.state(start=2)

    def update(self, w, g):
        centred = g - spec.mean(g, whole=True) - spec.mean(g)
        self.scale = self.scale + 1
        spread = spec.max(centred, whole=True) - spec.min(w, whole=True)
        return w - self.lr * self.scale * centred / spread


def test_totals_that_depend_on_other_totals(device):
    params = rig.parameters(device, [(40, 70), (5,), (2, 1500)])
    rig.give_gradients(params)
    expected = []
    for each in params:
        w, g = (x.detach().double().reshape(len(x), -1) for x in (each, each.grad))
        centred = g - g.mean() - g.mean(1, keepdim=True)
        expected.append((w - 1.5 * centred / (centred.max() - w.min())).view_as(each))
    optim.from_spec(Standardised)(params).step()
    rig.assert_close(params, expected)


def test_more_tensors_than_a_launch_has_room_for(device):
    ours = rig.parameters(device, [(0 if at % 16 else 3,) for at in range(470)])
    others = rig.twins(ours)
    rig.give_gradients(ours, others)
    optim.Adam(ours).step()
    torch.optim.Adam(others, lr=0.01).step()
    rig.assert_close(ours, others)


def test_bfloat16_weights_get_fp32_moments_and_small_steps_add_up(device):
    def trained(**options):
        weights = nn.Parameter(torch.ones(4000, dtype=torch.bfloat16, device=device))
        optimizer = optim.Adam([weights], lr=2e-4, **options)
        for _ in range(5):
            weights.grad = torch.ones_like(weights)
            optimizer.step()
        assert optimizer.state[weights]["momentum2"].dtype is torch.float32
        return weights.detach()

    assert 1 - trained().double().mean().item() == pytest.approx(1e-3, rel=0.1)
    assert trained(stochastic_rounding=False).eq(1).all()
    assert not torch.equal(trained(seed=1), trained(seed=2))
    assert torch.equal(trained(), trained())  # so replicas agree, however their ranks are seeded


def test_types_mix_in_one_optimizer(hardware):
    ours = [
        rig.parameters(hardware, [(50, 50)], dtype)[0]
        for dtype in (torch.float32, torch.bfloat16, torch.bfloat16)
    ]
    ours[2].grad_dtype = torch.float32
    others = rig.twins(ours, torch.float64)
    rig.give_gradients(ours[:2], others[:2])
    others[2].grad = torch.randn_like(others[2])
    ours[2].grad = others[2].grad.float()
    optim.Adam(ours, lr=0.5).step()
    torch.optim.Adam(others, lr=0.5).step()
    for own, other in zip(ours, others, strict=True):
        torch.testing.assert_close(own.double(), other, rtol=torch.finfo(own.dtype).eps, atol=1e-6)


@pytest.mark.parametrize("name", ["Adam", "RowwiseAdagrad"])
def test_any_layout_of_weights_and_gradients(hardware, name):
    base = torch.randn(8, 12, 3, 3, device=hardware)
    views = [
        base.to(memory_format=torch.channels_last),
        base.clone()[:, ::2],
        base.clone().transpose(0, 1),
        base.flatten().clone()[1:],  # unaligned
        base[:, :, 0, 0].clone(),
    ]
    ours = [nn.Parameter(each) for each in views]
    others = [nn.Parameter(each.clone(memory_format=torch.contiguous_format)) for each in views]
    pair = [getattr(optim, name)(params, **OPTIONS[name]) for params in (ours, others)]
    for step in range(3):
        rig.give_gradients(others, ours) if step else rig.give_gradients(ours, others)
        ours[-1].grad = ours[-1].grad.to_sparse() if step == 2 else ours[-1].grad
        for optimizer in pair:
            optimizer.step()
    rig.assert_close(ours, others, 1e-6)


def test_same_bits_on_any_number_of_threads():
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            results.append(rig.parameters("cpu", [(300, 300), (7,)]))
            rig.give_gradients(results[-1])
            optim.LAMB(results[-1]).step()
    finally:
        torch.set_num_threads(threads)
    rig.assert_equal(*results)


@pytest.mark.parametrize("kind", [Table, HostTable])
def test_states_start_from_a_value(hardware, kind):
    table = kind(6, 4, cache_rows=8) if kind is HostTable else kind(6, 4)
    bags, dense = EmbeddingBags([table], device=hardware), rig.parameters(hardware, [(6, 4)])
    ours = [*bags.parameters(), *dense]
    others = [nn.Parameter(each.detach().to(hardware, copy=True)) for each in ours]
    options = {"lr": 0.5, **OPTIONS["Adagrad"]}
    optimizer = optim.Adagrad(ours, initial_states={"momentum1": 3}, **options)
    ids = torch.arange(7, device=hardware)
    (bags(ids[:-1], ids).sin().sum() + dense[0].sin().sum()).backward()
    sum(each.sin().sum() for each in others).backward()
    optimizer.step()
    torch.optim.Adagrad(others, initial_accumulator_value=3, **options).step()
    rig.assert_close(ours, others)


def test_a_virtual_table_refuses_a_start_by_name():
    bags = EmbeddingBags([VirtualTable(4, name="user", cache_rows=8)])
    with pytest.raises(ValueError, match=r"'momentum1' cannot start .* virtual table 'user'"):
        optim.Adagrad(bags, initial_states={"momentum1": 0.1})
