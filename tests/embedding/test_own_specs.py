import cProfile
import math
import pickle
import re
from enum import Enum
from fractions import Fraction
from typing import ClassVar

import pytest
import torch

from kernelgen import EmbeddingBags, Table, optim, spec
from kernelgen.genscript import spec as spec_language
from kernelgen.genscript.dtypes import FP32
from kernelgen.genscript.operators.embedding import Update
from kernelgen.genscript.rules.schedule import compile_program
from tests.embedding import oracle

Shape = Enum("Shape", {"plain": 1, '*/ #error "text became code"': 2})


@spec.optimizer
class Everything:
    """Each operation on values of each rank, under names that C++ and the templates use."""

    double: float = 0.3
    args: int = 3
    π: float = 0.5
    shape: Shape = Shape.plain
    slice: spec.PerElement
    row: spec.PerRow
    step: spec.PerRow = spec.stored_as("int64")

    def update(self, w, g):
        self.step += spec.step // 2 + self.args % 2
        plan = spec.norm(g) + self.double**spec.step
        self.row = spec.log(plan + 1) + spec.exp(-self.row) + spec.floor(self.step / 2)
        const = spec.where((g > 0) & ~(w >= 1) | (g == w), spec.sqrt(spec.abs(g)), spec.sign(w))
        self.slice = spec.clamp(const - spec.mean(const), -self.π, 2) + self.slice / self.row
        span = spec.exp(spec.minimum(w, 1)) + spec.log(1 + g**2) + (1 + w * w) ** self.double
        return span / spec.maximum(spec.sum(self.slice**2), 1) + spec.floor(w) + w % 2 / spec.width


def everything(w, g, s, t):
    s["step"] = s["step"] + t // 2 + 1
    s["row"] = (g.norm(dim=1) + 0.3**t).log1p() + (-s["row"]).exp() + s["step"] // 2
    picked = g.abs().sqrt().where((g > 0) & (w < 1), w.sign())
    centred = picked - picked.mean(1, keepdim=True)
    s["slice"] = centred.clamp(-0.5, 2) + s["slice"] / s["row"][:, None]
    total = w.clamp(max=1).exp() + (g**2).log1p() + (1 + w**2) ** 0.3
    return total / (s["slice"] ** 2).sum(1, True).clamp(min=1) + w.floor() + w % 2 / w.shape[1]


def test_every_operation_and_awkward_names(device):
    bags = EmbeddingBags([Table(12, 5), Table(7, 40)], device=device)
    optimizer = optim.from_spec(Everything)(bags, shape=list(Shape)[1])
    for step in (1, 2, 3):
        oracle.check_step(bags, optimizer, everything, step, [oracle.random_batch(bags, 4, 4)])


def test_an_optimizer_of_ones_own_can_be_pickled():
    optimizer = optim.from_spec(Everything)(EmbeddingBags([Table(3, 4)]), args=5)
    twin = pickle.loads(pickle.dumps(optimizer))
    assert (type(twin), twin.param_groups[0]["args"]) == (type(optimizer), 5)


@spec.optimizer
class Renormalising:
    lr: float = 0.1
    sweeps: spec.PerRow = spec.stored_as("int64")
    longest: spec.PerTable

    def update(self, w, g):
        return w - self.lr * g / (1 + self.longest)

    def sweep_due(self):
        return spec.step % 2 == 0

    def sweep(self, w):
        self.longest = spec.largest(spec.norm(w))
        self.sweeps += 1
        return w * self.sweeps / spec.norm(w)


def test_a_sweep_with_row_sums_and_states(device):
    def rule(w, g, s, t):
        return w - 0.1 * g / (1 + s["longest"])

    def sweep(w, s, t):
        if t % 2 == 0:
            s["longest"], s["sweeps"] = w.norm(dim=1).max(), s["sweeps"] + 1
            w *= s["sweeps"][:, None] / w.norm(dim=1, keepdim=True)

    rule.sweep = sweep
    bags = EmbeddingBags([Table(300, 1), Table(70, 33), Table(3, 600)], device=device)
    optimizer = optim.from_spec(Renormalising)(bags)
    for step in range(1, 5):
        oracle.check_step(bags, optimizer, rule, step, [oracle.random_batch(bags, 4, 4)])


CELL = """\
@spec.optimizer
class Mine:
    lr: float = 0.1
    total: spec.PerRow
    most: spec.PerTable

    def update(self, w, g):
        return w

    def sweep_due(self):
        return True

    def sweep(self, w):
        return w

    def {signature}:
        {line}
        return {result}
"""


def run_cell(source):
    """As a notebook does: no file holds the class."""
    namespace = {"__name__": "__main__", "spec": spec, "math": math, "torch": torch}
    exec(compile(source, "<cell 3>", "exec"), namespace)
    return optim.from_spec(namespace["Mine"])


UPDATE = "update(self, w, g)"


@pytest.mark.parametrize(
    ("signature", "line", "message"),
    [
        (UPDATE, "if spec.norm(g) > 1: g = g / 2", "Use spec.where"),
        (UPDATE, "g = max(g, 0)", "spec.maximum"),
        (UPDATE, "g = math.sqrt(g)", "Use spec.sqrt"),
        (UPDATE, "g = torch.sqrt(g)", "functions of kernelgen.spec"),
        (UPDATE, "g = g.sqrt()", "functions of kernelgen.spec"),
        (UPDATE, "g = g[0]", "cannot be indexed"),
        (UPDATE, "self.total = g * g", "'total' holds one number per row"),
        (UPDATE, "self.momentum += g", "'momentum' is not declared"),
        (UPDATE, "self.momentum = g", "'momentum' is not declared"),
        (UPDATE, "self.lr = 0.5", "'lr' is a hyper-parameter"),
        (UPDATE, "self.most = 1", "only sweep can assign it"),
        (UPDATE, "g = spec.mean(self.total)", "has no elements"),
        (UPDATE, "g = g + 'text'", "got str"),
        (UPDATE, "g = g * 10**40", "too large"),
        (UPDATE, "g = g * (spec.step & 1)", "not an integer's bits"),
        (UPDATE, "g = speed", "name 'speed' is not defined"),
        ("gradient(self, g)", "g = g * self.total", "gradient cannot use the state 'total'"),
        ("read_scale(self)", "self.total = 1", "read_scale cannot assign a state"),
        ("sweep(self, w)", "self.most = self.total", "Reduce this value with spec.largest"),
        ("sweep(self, w)", "w = w / spec.largest(self.total)", "only be assigned"),
        ("sweep(self, w)", "w = spec.first_half(2 * w)", "first_half takes the weights"),
    ],
)
def test_a_mistake_is_reported_at_its_line(signature, line, message):
    mine = run_cell(CELL.format(signature=signature, line=line, result="1"))
    with pytest.raises(spec.SpecError, match=f"<cell 3>:17: in Mine.*{re.escape(message)}"):
        mine(EmbeddingBags([Table(3, 4)]))


@pytest.mark.parametrize(
    ("signature", "result", "message"),
    [
        (UPDATE, "None", "must return a value"),
        (UPDATE, "spec.first_half(w)", "only sweep can use"),
        ("update(self, w)", "w", "takes 2 positional arguments"),
        ("gradient(self, g)", "g / spec.norm(g)", "cannot use sum, mean or norm"),
    ],
)
def test_a_mistake_in_a_whole_method_is_reported_at_its_head(signature, result, message):
    mine = run_cell(CELL.format(signature=signature, line="pass", result=result))
    with pytest.raises(spec.SpecError, match=f"<cell 3>:16: in Mine.*{message}"):
        mine(EmbeddingBags([Table(3, 4)]))


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("name: str = 'a'", "field 'name' must be a float"),
        ("seed: int = 1", "'seed' is an argument of every optimizer"),
        ("lr: float = '0.1'", "must be a number"),
        ("total: spec.PerRow = 1.0", "starts at zero"),
        ("total: spec.PerElement = spec.stored_as('int64')", "int64 if it is per row"),
        ("total: spec.PerRow = spec.stored_as('fp7')", "if it is per row; got 'fp7'"),
        ("total = spec.PerRow", "'total' needs an annotation"),
        ("beta = spec.limited(0.9)", "'beta' needs an annotation"),
        ("gradient: float = 1.0", "the name of a spec's method"),
        ("read_scale = 1.0", "must be a plain method"),
        ("fast: bool", "needs a default of type bool"),
        ("def sweep(self, w): return w", "go together"),
    ],
)
def test_a_mistaken_field_is_named(field, message):
    source = f"@spec.optimizer\nclass Mine:\n  {field}\n  def update(self, w, g): return w"
    with pytest.raises(spec.SpecError, match=f"in Mine: .*{re.escape(message)}"):
        run_cell(source)


def test_running_a_cell_again_takes_the_new_rule():
    for factor in (2, 3):
        bags = EmbeddingBags([Table(1, 1)])
        bags.weights[0].fill_(1)
        source = f"@spec.optimizer\nclass Mine:\n  def update(self, w, g): return {factor} * w"
        run_cell(source)(bags, in_backward=True)
        bags(torch.tensor([0]), torch.tensor([0, 1])).backward()
        assert bags.weights[0].item() == factor


def test_the_spec_hash_follows_the_mathematics_and_not_the_names():
    def hash_of(line, result, signature=UPDATE):
        mine = run_cell(CELL.format(signature=signature, line=line, result=result))
        return Update(mine.declared, FP32).spec_hash

    assert hash_of("x = 2 * g", "w - x") == hash_of("y = 2 * g", "w - y")
    hashes = [
        hash_of("x = 2 * g", "w - x"),
        hash_of("x = 3 * g", "w - x"),
        hash_of("x = 2 * g", "x - w"),
        hash_of("x = 2 * g", "w + x"),
        hash_of("self.total = spec.sum(g)", "w"),
        hash_of("pass", "w"),
        hash_of("pass", "2 * g", "gradient(self, g)"),
    ]
    assert len(set(hashes)) == len(hashes)


def test_rendered_values_are_named_after_what_they_hold():
    names = set(compile_program(optim.Adam.declared).names.values())
    assert names >= {"beta1_", "beta2_", "one_minus_beta1_", "inverse_beta2_correction_"}
    assert not [name for name in names if re.search(r"_\d+_$", name)]


def test_a_spec_is_traced_alike_under_a_profiler():
    def names():
        mine = run_cell(CELL.format(signature=UPDATE, line="twice = 2 * g", result="w - twice"))
        return list(compile_program(mine.declared).names.values())

    with cProfile.Profile():
        profiled = names()
    assert profiled == names() == ["twice_"]


def test_class_constants_other_real_numbers_and_modes_that_differ_in_case():
    case = Enum("case", {"a": 2, "A": 3})

    @spec.optimizer
    class Mine:
        share: ClassVar[Fraction] = Fraction(1, 4)
        mode: case = case.a

        def update(self, w, g):
            return g * self.share * self.mode.value

    bags = EmbeddingBags([Table(1, 1)])
    optim.from_spec(Mine)(bags, mode=case.A, in_backward=True)
    bags(torch.tensor([0]), torch.tensor([0, 1])).backward()
    assert bags.weights[0].item() == 0.75


def test_a_mistake_in_a_property_is_not_taken_for_a_missing_field():
    @spec.optimizer
    class Mine:
        @property
        def rate(self):
            return spec.step.sqrt()

        def update(self, w, g):
            return w - self.rate * g

    with pytest.raises(spec.SpecError, match="a traced value has no 'sqrt'"):
        optim.from_spec(Mine)(EmbeddingBags([Table(1, 1)]))


def test_two_specs_that_would_render_to_one_file_are_refused():
    namespace = {"__name__": "rules", "spec": spec}
    for name in ("MyRule", "My_Rule"):
        exec(f"@spec.optimizer\nclass {name}:\n  def update(self, w, g): return w", namespace)
    with pytest.raises(spec.SpecError, match="MyRule and My_Rule would both be rendered"):
        spec_language.specs_in(namespace)
