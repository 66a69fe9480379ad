"""A state's type must hold what the spec assigns to it."""

import pytest
import torch

from kernelgen import EmbeddingBags, Table, optim
from kernelgen.genscript import spec
from kernelgen.genscript.optimizers import BUILT_IN
from kernelgen.genscript.rules.schedule import compile_program


def refused(optimizer, dtype):
    """The float states that cannot have this type."""
    names = set()
    for state in optimizer.states:
        try:
            if state.declared_dtype is None:
                compile_program(optimizer.configured({}, {state.name: dtype}))
        except spec.SpecError:
            names.add(state.name)
    return names


@pytest.mark.parametrize("optimizer", BUILT_IN, ids=lambda each: each.name)
def test_only_sums_of_squares_are_refused_and_only_in_fp16(optimizer):
    name, squares = optimizer.name, set()
    if "Adam" in name or "LAMB" in name or name == "RMSprop":
        squares = {"momentum2"}
    elif "Adagrad" in name or "RMSprop" in name:
        squares = {"momentum1"}
    elif name == "FTRL":
        squares = {"squares"}
    assert refused(optimizer, "fp16") == squares
    assert refused(optimizer, "bf16") == set()


@spec.optimizer
class Misleading:
    """No name here tells what its state holds."""

    momentum2: spec.PerElement
    a: spec.PerElement
    b: spec.PerElement
    c: spec.PerRow
    d: spec.PerElement
    e: spec.PerRow
    f: spec.PerRow

    def update(self, w, g):
        self.momentum2 = 0.9 * self.momentum2 + g
        self.d = spec.maximum(self.d, self.a)
        self.a = 0.9 * self.a + 0.1 * spec.abs(g) ** 3
        step = spec.sqrt(self.b + 1e-6) / spec.sqrt(self.a + 1e-6) * g
        self.b = 0.9 * self.b + 0.1 * step**2
        self.c = spec.norm(g)
        self.e += 1
        self.f = spec.where(self.c > 0, spec.step, self.f)
        return w - step


def test_the_trace_decides_and_not_the_name():
    assert refused(spec.parsed(Misleading), "fp16") == {"a", "b", "d", "e", "f"}
    assert refused(spec.parsed(Misleading), "bf16") == {"e", "f"}


def test_the_error_names_the_state_and_what_to_use():
    with pytest.raises(ValueError, match=r"'momentum2' of Adam .* as fp16.*Use bf16 or fp32"):
        optim.Adam(EmbeddingBags([Table(3, 4)]), state_dtypes={"momentum2": torch.float16})
