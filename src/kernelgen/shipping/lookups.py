"""The shipped lookups in Python, so that a package also runs without its native library."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from kernelgen.genscript.native.lookups import LOOKUP, QUANTIZED_LOOKUP
from kernelgen.genscript.operators.embedding import FaultCode
from kernelgen.genscript.signatures import Call, Signature
from kernelgen.runtime.faults import FaultMonitor
from kernelgen.runtime.loader import bind
from kernelgen.runtime.operators import SIGNATURES, define_operator, last_failure
from kernelgen.runtime.shapes import Shapes, chosen_by
from kernelgen.tables.forward import ForwardPass

# Inductor copies a call's arguments into a comment of its code, which a line end would break.
_BETWEEN_SUBJECTS = "\x1f"


class _Shown(str):
    """A value that is already spelled as a message shows it."""

    __repr__ = str.__str__


def details_of(forward: ForwardPass) -> str:
    lines = ((f"{word}={value!r}" for word, value in each.items()) for each in forward.details)
    return _BETWEEN_SUBJECTS.join(map("\t".join, lines))


@cache
def _monitor(details: str) -> FaultMonitor:
    def words(subject: int) -> dict[str, str]:
        pairs = (
            each.split("=", 1) for each in details.split(_BETWEEN_SUBJECTS)[subject].split("\t")
        )
        return {word: _Shown(value) for word, value in pairs}

    return FaultMonitor(FaultCode, words)


@cache
def _variant_and_call(signature: Signature, chosen: tuple[object, ...]) -> tuple[Any, Call]:
    variant = signature.variant_for(chosen)
    return variant, signature.call_of(variant)


def _run(signature: Signature, *values: object) -> None:
    try:
        _launch(signature, values)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        last_failure.keep(error)
        raise


def _launch(signature: Signature, values: Sequence[object]) -> None:
    arguments: dict[str, Any] = dict(zip(signature.parameters, values, strict=True))
    variant, call = _variant_and_call(signature, chosen_by(signature, arguments))
    shapes = Shapes(call, arguments)
    record = _monitor(arguments["details"]).record(shapes.device)
    record.begin_call()
    bind(variant, shapes.device)(**shapes.checked_inputs(), fault=record.tensor)
    record.poll()


def _define(signature: Signature) -> Callable[..., None]:
    SIGNATURES[signature.name] = signature
    real: Callable[..., None] = partial(_run, signature)
    return define_operator(signature.name, signature.example.schema, real, lambda *values: None)


OPERATORS = {signature: _define(signature) for signature in (LOOKUP, QUANTIZED_LOOKUP)}
