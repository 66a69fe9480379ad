"""A variant that is missing is named, with a command that builds that very one."""

import shlex

import pytest

from kernelgen.build.request import Request
from kernelgen.genscript import spec
from kernelgen.genscript.dtypes import BF16, FP16
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.operators.delta_rule import StatePass
from kernelgen.genscript.operators.embedding import Lookup, Update
from kernelgen.genscript.operators.quantized import QuantizedLookup
from kernelgen.genscript.optimizers import BUILT_IN, RowwiseAdagrad
from kernelgen.genscript.row_formats import Minifloat
from kernelgen.genscript.selectors import parse_selector, selector_of
from tests.processes import run_python, start_python

CHANGED = spec.parsed(RowwiseAdagrad).configured(
    {"max_gradient": 0.5, "weight_decay_mode": "decouple"}, {"momentum1": "bf16"}
)
UNLISTED = [
    Update(CHANGED, FP16),
    Lookup(FP16, BF16, "max"),
    QuantizedLookup(Minifloat(4, 2, 1), BF16, pooled=False),
    StatePass(FP16, 24, 200, v_first=True, portable=True, chunk_size=16),
]


def test_every_variant_is_read_back_from_its_selector():
    listed = [each for variants in Request().variants().values() for each in variants]
    for variant in listed + UNLISTED:
        assert parse_selector(selector_of(variant), BUILT_IN) == variant
    for variant in listed:
        assert parse_selector(f"{variant.operator}.{variant.name}", BUILT_IN) == variant


def test_a_selector_as_people_type_it():
    typed = " Embedding. lookup( Weights = float16, output='BF16', pooling=max ) "
    assert parse_selector(typed, BUILT_IN) == Lookup(FP16, BF16, "max")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sort", "must start with one of delta_rule, .*embedding"),
        ("embedding.srot", "'srot' is none of sort"),
        ("embedding.Lookup(", "was never closed"),
        ("embedding.Lookup()", "missing 1 required .* 'weights'"),
        ("embedding.Lookup(fp16)", r"expected Name\(choice=value"),
        ("embedding.Lookup(weights=fp16, width=4)", "'width' is none of weights"),
        ("embedding.Lookup(weights=fp16, pooling='../x')", "no valid str"),
        ("embedding.Lookup(weights=print('run'))", "malformed"),
        ("embedding.Update(optimizer=Adam(gamma=1), weights=fp16)", "'gamma' is none of"),
        ("delta_rule.Recurrent(dtype=fp16, key_size=8.5, value_size=8)", "no valid int"),
    ],
)
def test_a_bad_selector_is_explained(text, message):
    with pytest.raises(SpecError, match=f"cannot read the variant .*{message}"):
        parse_selector(text, BUILT_IN)


RULE = """
from kernelgen import spec

@spec.optimizer
class Signed:
    ascend: bool = False

    def update(self, w, g):
        return w + g if self.ascend else w - g
"""
USE = """
import torch
from kernelgen.genscript import spec
from kernelgen.genscript.dtypes import BF16
from kernelgen.genscript.operators.embedding import Update
from kernelgen.runtime.loader import load
from rule import Signed

cpu, ascending = torch.device("cpu"), spec.parsed(Signed).configured({"ascend": True}, {})
print(load(Update(ascending, BF16), cpu).library.path(cpu))
"""


def test_the_command_in_the_error_builds_what_was_missing(tmp_path):
    project = tmp_path / "my project"
    project.mkdir()
    (project / "rule.py").write_text(RULE)
    (project / "use.py").write_text(USE)
    slim = {"CXX": "no-such-compiler", "KERNELGEN_CACHE_DIR": tmp_path / "cache"}
    with start_python(project / "use.py", **slim) as process:
        error = process.communicate()[0].splitlines()[-1]
    assert "embedding.update_signed_ascend_on_bf16 has not been built" in error
    run_python("-m", *shlex.split(error.partition("this builds it: ")[2]))
    assert run_python(project / "use.py", **slim).startswith(str(project / "generated"))
