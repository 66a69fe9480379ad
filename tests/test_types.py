"""A state's type is derived once. Allocation, the argument check and each kernel read it."""

import re

import pytest
import torch

from kernelgen import EmbeddingBags, Table, optim, spec
from kernelgen.genscript.dtypes import FLOATS, FP16
from kernelgen.genscript.operators.embedding import OPERATOR, Update
from kernelgen.genscript.optimizers import BUILT_IN
from kernelgen.genscript.render import TEMPLATES, render_variant
from kernelgen.runtime.loader import torch_dtype

C_TYPES = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.int64: "int64_t"}


def assert_rendered_as(variant, backend, state, dtype):
    files = render_variant(variant, backend)
    folder = f"{backend.name}/embedding"
    assert f'"{state}_state", {dtype},' in files[f"{folder}/{variant.name}.py"]
    if variant.is_compiled(backend):
        source = files[f"{folder}/{variant.source_name(backend)}"]
        assert set(re.findall(rf"(\w+)\* {state}_state;", source)) == {C_TYPES[dtype]}


@pytest.mark.parametrize("weights", FLOATS, ids=str)
@pytest.mark.parametrize("declared", BUILT_IN, ids=lambda each: each.name)
def test_states_are_fp32_or_integers_whatever_the_table(declared, weights):
    bags = EmbeddingBags([Table(3, 4, dtype=torch_dtype(weights))])
    allocated = optim.from_spec(declared.rule)(bags).table_state(0)
    per_table = {each.name for each in declared.settings if each.is_state}
    assert allocated.keys() - per_table == {state.name for state in declared.states}
    for state in declared.states:
        expected = torch.int64 if state.kind.value == "int" else torch.float32
        assert allocated[state.name].dtype is expected
        for backend in OPERATOR.backends:
            assert_rendered_as(Update(declared, weights), backend, state.name, expected)


@spec.optimizer
class ThriftyMomentum:
    lr: float = 0.5
    velocity: spec.PerElement = spec.stored_as("bf16")

    def update(self, w, g):
        self.velocity = 0.5 * self.velocity + g
        return w - self.lr * self.velocity


@pytest.mark.parametrize("backend", OPERATOR.backends, ids=str)
def test_changing_the_spec_changes_the_check_and_the_kernel(backend):
    variant = Update(optim.from_spec(ThriftyMomentum).declared, FP16)
    assert_rendered_as(variant, backend, "velocity", torch.bfloat16)


def test_changing_the_spec_changes_what_is_stored(device):
    bags = EmbeddingBags([Table(3, 8, dtype=torch.float16)], device=device)
    bags.weights[0].zero_()
    optimizer = optim.from_spec(ThriftyMomentum)(bags)
    for _ in range(2):
        bags(torch.tensor([1], device=device), torch.tensor([0, 1], device=device)).sum().backward()
        optimizer.step()
    velocity = optimizer.table_state(0)["velocity"]
    assert velocity.dtype is torch.bfloat16
    assert velocity[:, 0].tolist() == [0, 1.5, 0]
    assert bags.weights[0][:, 0].tolist() == [0, -1.25, 0]


def test_no_template_names_an_optimizer():
    names = re.compile("|".join(rf"\b{each.name}\b" for each in BUILT_IN), re.IGNORECASE)
    templates = [path for path in TEMPLATES.rglob("*") if path.is_file()]
    assert templates
    assert [path.name for path in templates if names.search(path.read_text())] == []
