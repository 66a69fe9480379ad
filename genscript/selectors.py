"""The text that names one variant on a command line.

It is `embedding.update_adam_fp16` for a variant that its operator lists. Any variant can be spelled
by its choices, as `embedding.Update(optimizer=Adam(max_gradient=1), weights=fp16)`. That looks like
Python, but is only parsed, and never run.
"""

import ast
import dataclasses
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from importlib import import_module
from typing import Any

from kernelgen.genscript import spec
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.operators import find_operator, operator_names, operator_of
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.genscript.variant import Operator, Selection, Variant


def selector_of(variant: Variant) -> str:
    by_name = operator_of(variant).variant_named or variant.is_selected_by_name
    return f"{variant.operator}.{variant.name if by_name else _spell(variant)}"


def _spell(value: Any) -> str:
    if isinstance(value, Optimizer):
        name, choices = value.name, dict(_changes(value))
    elif dataclasses.is_dataclass(value):
        fields = ((each, getattr(value, each.name)) for each in dataclasses.fields(value))
        name = type(value).__name__
        choices = {field.name: chosen for field, chosen in fields if chosen != field.default}
    else:
        return value.name.lower() if isinstance(value, Enum) else str(value)
    return f"{name}({', '.join(f'{key}={_spell(each)}' for key, each in choices.items())})"


def _changes(optimizer: Optimizer) -> Iterator[tuple[str, object]]:
    """How it differs from its spec. Any number turns an optional setting on."""
    plain = spec.parsed(optimizer.rule)
    for setting in optimizer.settings:
        if setting not in plain.settings:
            yield setting.name, 1 if setting.is_on else None
    yield from (
        (each.name, each.value) for each in optimizer.switches if each not in plain.switches
    )
    for state in optimizer.states:
        if state not in plain.declared_states:
            yield state.name, state.declared_dtype


def parse_selector(
    text: str, optimizers: Sequence[Optimizer], own: Sequence[Operator] = ()
) -> Variant:
    """Of two `optimizers` with one name, the later is meant. `own` come from a user's specs."""
    name, _, choice = (part.strip() for part in text.partition("."))
    candidates = [each for each in own if each.name.lower() == name.lower()]
    if name.lower() in operator_names():
        candidates.insert(0, find_operator(name.lower()))
    try:
        if not candidates:
            names = dict.fromkeys([*operator_names(), *(each.name for each in own)])
            raise SpecError(f"it must start with one of {', '.join(names)}, and a dot")
        for operator in candidates[:-1]:
            with suppress(SpecError):
                return _variant_of(operator, choice, optimizers)
        return _variant_of(candidates[-1], choice, optimizers)
    except (SyntaxError, TypeError, ValueError) as error:
        raise SpecError(f"cannot read the variant {text!r}: {error}") from None


def _variant_of(operator: Operator, choice: str, optimizers: Sequence[Optimizer]) -> Variant:
    if operator.variant_named:
        return operator.variant_named(choice)
    if "(" not in choice:
        listed = operator.variants(Selection(tuple(optimizers), has_fp8_tables=True))
        return typing.cast(Variant, _pick({each.name: each for each in listed}, choice))
    if operator.name in operator_names():
        module = import_module(f"kernelgen.genscript.operators.{operator.name}")
        optimizers = (*spec.specs_in(vars(module)), *optimizers)
    name, arguments = _split(ast.parse(choice, mode="eval").body)
    kinds = (each for each in _kinds_of(Variant) if getattr(each, "operator", "") == operator.name)
    concrete = {each.__name__: each for each in kinds if hasattr(each, "template")}
    known = {each.name: each for each in optimizers}
    return typing.cast(Variant, _construct(_pick(concrete, name), arguments, known))


def _pick(known: Mapping[str, Any], name: str) -> Any:
    for each in (name, *known):
        if each in known and each.lower() == name.lower():
            return known[each]
    raise SpecError(f"{name!r} is none of {', '.join(known)}")


def _kinds_of(base: type[Any]) -> Iterator[type[Any]]:
    yield base
    for kind in base.__subclasses__():
        yield from _kinds_of(kind)


def _split(node: ast.expr) -> tuple[str, dict[str, ast.expr]]:
    match node:
        case ast.Name(name):
            return name, {}
        case ast.Call(ast.Name(name), [], keywords):
            return name, {str(each.arg): each.value for each in keywords}
    raise SpecError(f"expected Name(choice=value, ...), got {ast.unparse(node)}")


def _construct(
    kind: type, arguments: Mapping[str, ast.expr], optimizers: Mapping[str, Optimizer]
) -> object:
    hints = typing.get_type_hints(kind)
    fields = {each.name: each.name for each in dataclasses.fields(kind)}
    nodes: dict[str, ast.expr] = {_pick(fields, name): node for name, node in arguments.items()}
    return kind(**{name: _read(node, hints[name], optimizers) for name, node in nodes.items()})


def _read(node: ast.expr, hint: Any, optimizers: Mapping[str, Optimizer]) -> object:
    if hint is Optimizer:
        name, arguments = _split(node)
        return _configure(_pick(optimizers, name), arguments)
    if dataclasses.is_dataclass(hint) and isinstance(hint, type):
        name, arguments = _split(node)
        kind = _pick({each.__name__: each for each in _kinds_of(hint)}, name)
        return _construct(kind, arguments, optimizers)
    value = _literal(node)
    if hint is DType:
        return DType.parse(value)
    if isinstance(hint, type) and issubclass(hint, Enum):
        return _pick(hint.__members__, str(value))
    # A string becomes part of a file's name, and of its source.
    if type(value) is not (typing.get_origin(hint) or hint) or (
        isinstance(value, str) and not value.isidentifier()
    ):
        raise SpecError(f"{ast.unparse(node)} is no valid {hint.__name__}")
    return value


def _configure(optimizer: Optimizer, arguments: Mapping[str, ast.expr]) -> Optimizer:
    states = {state.name for state in optimizer.states}
    names = [*states, *(each.name for each in optimizer.settings + optimizer.switches)]
    known = {name: name for name in sorted(names)}
    values = {_pick(known, name): _literal(node) for name, node in arguments.items()}
    return optimizer.configured(values, {name: values[name] for name in states & set(values)})


def _literal(node: ast.expr) -> object:
    """A bare word is a string."""
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)
