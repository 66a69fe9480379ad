"""The spec hash: what a library and its binding must agree on. Names of variables, defaults of
run-time numbers and documentation are no part of it.
"""

import dataclasses
import hashlib
import json
from enum import Enum

from kernelgen.genscript.arguments import Entry
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.genscript.rules.schedule import describe_mathematics


def hash_spec(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=_describe).encode()).hexdigest()[:16]


def _describe(part: object) -> object:
    """What stands for a value that JSON has no form for."""
    match part:
        case Entry():
            fields = [(field.name, field.c_type) for field in part.fields]
            tensors = [(each.name, each.dtypes, each.shape) for each in part.tensors]
            records = [each.record.fields for each in part.tensors if each.record]
            return part.name, part.schema, part.workspace, fields, tensors, records
        case Optimizer():
            return part.name, part.settings, part.switches, part.states, describe_mathematics(part)
        case Enum():
            return part.name
        case frozenset():
            return sorted(map(hash_spec, part))
    if dataclasses.is_dataclass(part):
        compared = (field.name for field in dataclasses.fields(part) if field.compare)
        return type(part).__name__, {name: getattr(part, name) for name in compared}
    raise SpecError(
        f"a variant cannot hold a {type(part).__name__}. Its fields may be numbers, strings, "
        "enums, and tuples, frozen sets or frozen dataclasses of those"
    )
