import pytest
import torch
from torch import nn

from kernelgen import EmbeddingBags, Table, optim
from kernelgen.genscript.optimizers import BUILT_IN
from tests.embedding import oracle

ADAM = {"beta1": 0.8, "weight_decay": 0.1}
COUNTER = {"weight_decay": 0.2, "max_counter_update_freq": 2, "adjustment_ub": 0.7}
ENSEMBLE = {"step_ema": 2, "step_swap": 4, "step_start": 2, "step_ema_coef": 0.6}
COWCLIP = {"weight_decay": 0.2, "weight_norm_coefficient": 0.3, "lower_bound": 0.5}
OPTIONS = {
    "SGD": {"weight_decay": 0.1, "max_gradient": 0.5},
    "MomentumSGD": {"momentum": 0.7, "weight_decay": 0.1, "nesterov": True},
    "LARS": {"momentum": 0.7, "eta": 0.3, "weight_decay": 0.1},
    "Adagrad": {"weight_decay": 0.1, "eps": 0.1},
    "FTRL": {"beta": 0.5, "l1": 0.8, "l2": 0.3},
    "RowwiseAdagrad": {"weight_decay": 0.2, "max_norm": 2.5, "max_gradient": 0.7},
    "GlobalDecayRowwiseAdagrad": {"weight_decay": 0.5, "start_iter": 2, "lower_bound": 0.8},
    "EMARowwiseAdagrad": {"step_ema": 2, "step_start": 3, "step_ema_coef": 0.6},
    "EnsembleRowwiseAdagrad": ENSEMBLE,
    "CounterRowwiseAdagrad": {
        **COUNTER,
        "counter_halflife": 3,
        "weight_decay_mode": "l2",
        "learning_rate_mode": "tail_id_lr_increase",
        "tail_id_threshold": 0.4,
        "threshold_is_ratio": True,
        "adjustment_iter": 1,
    },
    "CowClipRowwiseAdagrad": {**COWCLIP, "counter_halflife": 2, "weight_decay_mode": "l2"},
    "RowwiseRMSprop": {"ema_beta": 0.8, "ar_alpha": 0.9, "min_shrinkage": 0.5},
    "Adam": ADAM,
    "RowwiseBiasAdam": ADAM,
    "PartialRowwiseAdam": ADAM,
    "LAMB": ADAM,
    "PartialRowwiseLAMB": ADAM,
    "Lion": ADAM,
    "RMSprop": {"alpha": 0.8, "eps": 0.1, "weight_decay": 0.1, "momentum": 0.5, "centered": True},
    "NAdam": {**ADAM, "momentum_decay": 0.5},
    "RAdam": {**ADAM, "beta2": 0.9, "decoupled_weight_decay": True},
}


def train(bags, name, steps=5, weighted=False, state_dtypes=None, **options):
    optimizer = getattr(optim, name)(bags, lr=0.25, state_dtypes=state_dtypes, **options)
    for step in range(1, steps + 1):
        batches = [oracle.random_batch(bags, 4, 4) for _ in range(1 + step % 2)]
        if weighted:
            batches[0] += (torch.randn(len(batches[0][0]), device=bags.device),)
        oracle.check_step(bags, optimizer, oracle.RULES[name], step, batches, lr=0.25, **options)
    assert optimizer.step_count == steps
    return optimizer


def two_tables(device, dtype=torch.float32, pooling="sum"):
    tables = [Table(20, 7, dtype=dtype), Table(9, 72, dtype=dtype)]
    return EmbeddingBags(tables, pooling, device, feature_tables=[0, 1, 0])


@pytest.mark.parametrize("name", [each.name for each in BUILT_IN])
def test_each_optimizer_matches_float64_with_its_options_on(device, name):
    bags = two_tables(device)
    bags.weights[0][1] = 0  # where FBGEMM's LAMB and LARS stall or divide by zero
    optimizer = train(bags, name, **OPTIONS[name])
    for state, values in optimizer.table_state(0).items():
        assert (values.dtype is torch.int64) == (state in ("prev_iter", "row_counter"))


# A switch only changes the traced expressions, which every backend spells from the same table.
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RowwiseAdagrad", {"weight_decay": 0.2, "weight_decay_mode": "decouple"}),
        ("EnsembleRowwiseAdagrad", {**ENSEMBLE, "step_swap": 2, "reset_average": True}),
        (
            "CowClipRowwiseAdagrad",
            {**COWCLIP, "counter_halflife": -1, "weight_decay_mode": "decouple"},
        ),
    ],
)
def test_other_switches(hardware, name, options):
    train(two_tables(hardware), name, **options)


@pytest.mark.parametrize("halflife", [-2, -1, 0, 4])
@pytest.mark.parametrize(
    ("decay", "rate"), [("decouple", "tail_id_lr_decrease"), ("adagradw", "counter_sgd")]
)
def test_counter_modes(hardware, decay, rate, halflife):
    modes = {"weight_decay_mode": decay, "learning_rate_mode": rate, "tail_id_threshold": 1.5}
    bags = two_tables(hardware)
    train(bags, "CounterRowwiseAdagrad", counter_halflife=halflife, **modes, **COUNTER)


@pytest.mark.parametrize("name", ["RowwiseAdagrad", "RowwiseBiasAdam"])
def test_options_act_on_half_precision_tables(device, name):
    optimizer = train(two_tables(device, torch.float16), name, steps=2, **OPTIONS[name])
    assert optimizer.table_state(0)["momentum1"].dtype is torch.float32


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_global_decay_with_sample_weights(device, pooling):
    name = "GlobalDecayRowwiseAdagrad"
    train(two_tables(device, pooling=pooling), name, weighted=True, **OPTIONS[name])


def test_global_decay_refuses_max_pooling():
    with pytest.raises(ValueError, match='pooling="max"'):
        optim.GlobalDecayRowwiseAdagrad(two_tables("cpu", pooling="max"))


def test_states_in_bfloat16_are_rounded_at_random(device):
    halved = dict.fromkeys(["momentum1", "momentum2"], torch.bfloat16)
    optimizer = train(two_tables(device), "PartialRowwiseAdam", 2, state_dtypes=halved, **ADAM)
    assert {each.dtype for each in optimizer.table_state(1).values()} == {torch.bfloat16}

    bags = EmbeddingBags([Table(512, 8)], device=device)
    optimizer = optim.PartialRowwiseAdam(bags, beta1=0.999, state_dtypes=halved)
    for state in optimizer.table_state(0).values():
        state.fill_(1)
    ids = torch.arange(513, device=device)
    for _ in range(8):  # rounding to nearest would undo each of these steps
        (0 * bags(ids[:-1], ids)).sum().backward()
        optimizer.step()
    for state in optimizer.table_state(0).values():
        assert 1 - state.double().mean().item() == pytest.approx(1 - 0.999**8, rel=0.1)


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("SGD", torch.optim.SGD, {}),
        ("MomentumSGD", torch.optim.SGD, OPTIONS["MomentumSGD"]),
        ("Adagrad", torch.optim.Adagrad, OPTIONS["Adagrad"]),
        ("Adam", torch.optim.AdamW, {"weight_decay": 0.1}),
    ],
)
def test_matches_torch_optim_when_every_row_is_touched(device, name, theirs, options):
    module = nn.EmbeddingBag(6, 10, mode="sum", include_last_offset=True, device=device)
    bags = EmbeddingBags.from_modules([module])
    pairs = [
        (bags, getattr(optim, name)(bags, lr=0.1, **options)),
        (module, theirs(module.parameters(), lr=0.1, **options)),
    ]
    offsets = torch.tensor([0, 4, 4, 12], device=device)
    for _ in range(4):
        ids = torch.cat([torch.randperm(6), torch.randint(6, (6,))]).to(device)
        for model, optimizer in pairs:
            optimizer.zero_grad()
            model(ids, offsets).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(bags.weights[0], module.weight.detach())


def test_max_norm_rescales_a_hot_row_once(device):
    def trained():
        torch.manual_seed(3)
        bags = EmbeddingBags([Table(2, 24)], device=device)
        options = OPTIONS["RowwiseAdagrad"]
        optimizer = optim.RowwiseAdagrad(bags, lr=0.25, **options)
        batch = torch.arange(4000, device=device) % 2, torch.arange(0, 4001, 40, device=device)
        rule = oracle.RULES["RowwiseAdagrad"]
        oracle.check_step(bags, optimizer, rule, 1, [batch], 2e-4, lr=0.25, **options)
        return bags.weights[0]

    weights = trained()
    assert weights.norm(dim=1).tolist() == pytest.approx([2.5, 2.5])
    assert torch.equal(weights, trained())


def test_counters_are_exact_past_the_precision_of_a_float(device):
    bags = EmbeddingBags([Table(3, 4)], device=device)
    optimizer = optim.RowwiseBiasAdam(bags)
    optimizer.step_count = 2**40
    optimizer.table_state(0)["row_counter"].fill_(2**24)
    bags(torch.tensor([1], device=device), torch.tensor([0, 1], device=device)).sum().backward()
    optimizer.step()
    assert optimizer.table_state(0)["row_counter"].tolist() == [2**24, 2**24 + 1, 2**24]
    assert optimizer.step_count == 2**40 + 1


def test_only_a_training_forward_sweeps(device):
    bags = two_tables(device)
    optim.EMARowwiseAdagrad(bags, step_ema=1)
    before, batch = bags.weights[0].clone(), oracle.random_batch(bags, 2, 2)
    with torch.no_grad():
        bags(*batch)
    bags.eval()(*batch)
    assert torch.equal(bags.weights[0], before)
    bags.train()(*batch)
    assert not torch.equal(bags.weights[0], before)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Adam", {"beta1": 1.0}, "beta1 must be below 1"),
        ("EMARowwiseAdagrad", {"step_ema": 0}, "step_ema must be at least 1"),
        ("SGD", {"lr": "0.1"}, "lr must be a number"),
        ("SGD", {"momentum": 0.9}, "SGD has no option 'momentum'"),
        ("EMARowwiseAdagrad", {"step_ema": 2.5}, "step_ema must be an integer"),
        ("RowwiseAdagrad", {"weight_decay_mode": "l3"}, "one of none, l2, decouple"),
        ("RowwiseBiasAdam", {"state_dtypes": {"row_counter": "fp16"}}, "cannot be stored as"),
        ("Adam", {"state_dtypes": {"momentum3": "bf16"}}, "has no state 'momentum3'"),
        ("SGD", {"per_table": {0: {"max_gradient": 1}}}, "whether max_gradient is None"),
        ("MomentumSGD", {"per_table": {0: {"nesterov": True}}}, "nesterov chooses the kernel"),
        ("SGD", {"per_table": {"user": {"lr": 1}}}, "there is no table 'user'"),
    ],
)
def test_a_bad_option_is_named_and_attaches_nothing(name, options, message):
    bags = two_tables("cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(optim, name)(bags, **options)
    assert all(parameter.requires_grad for parameter in bags.parameters())
