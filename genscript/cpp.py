"""Spells in C++ the Python expressions and messages that argument lists hold.

The helpers that the results call are in `templates/torch/words.h`. They are named with their
namespace, since an argument may be called `text` or `power`.
"""

import ast
from collections.abc import Container
from string import Formatter

from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.faults import FAULT, FaultCodes

_SIGNS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.And: "&&",
    ast.Or: "||",
    ast.Not: "!",
    ast.USub: "-",
    ast.BitAnd: "&",
}
# C++ has no such operator, or rounds another way.
_FUNCTIONS = {ast.FloorDiv: "floor_divide", ast.Mod: "modulo", ast.Div: "divide", ast.Pow: "power"}
_METHODS = {"numel": "numel", "dim": "rank", "size": "size", "stride": "stride"}


def string(text: str) -> str:
    """A literal with exactly these characters."""
    plain = (32 <= byte < 127 and chr(byte) not in '"\\?' for byte in text.encode())
    pairs = zip(text.encode(), plain, strict=True)
    return (
        '"' + "".join(chr(byte) if is_plain else f"\\{byte:03o}" for byte, is_plain in pairs) + '"'
    )


def expression(source: str) -> str:
    return _spell(ast.parse(source, mode="eval").body)


def message(text: str) -> str:
    """The text of an f-string, as a `std::string`."""
    return _joined(text, None)


def fault_message(code: FaultCodes) -> str:
    """It reads the record `fault`, and takes any other word from `details`."""
    return _joined(code.wording, FAULT.fields)


def _joined(text: str, fault_fields: Container[str] | None) -> str:
    parts = []
    for literal, field, form, _ in Formatter().parse(text):
        parts += [string(literal)] * bool(literal)
        if field is None:
            continue
        if fault_fields is None:
            value = expression(field)
        elif field in fault_fields:
            value = f"fault.{field}"
        elif field == "real":
            value = "real_in(fault.value)"
        else:
            value = f"detail(details, fault.subject, {string(field)})"
        if form:
            value = (
                f"native::grouped({value})"
                if form == ","
                else f'native::formatted("%{form}", {value})'
            )
        parts.append(value)
    return f"native::text({', '.join(parts)})"


def _spell(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Constant(bool(value)):
            return str(value).lower()
        case ast.Constant(str(value)):
            return string(value)
        case ast.Constant(int(value) | float(value)):
            return repr(value)
        case ast.Subscript(ast.Attribute(ast.Name(tensor), "shape"), axis):
            return f"{tensor}.size({_spell(axis)})"
        case ast.Subscript(ast.Name(name), axis) if name.endswith("_shape"):
            return f"{name.removesuffix('_shape')}.size({_spell(axis)})"
        case ast.Call(ast.Attribute(ast.Name(tensor), method), values) if method in _METHODS:
            return f"{tensor}.{_METHODS[method]}({', '.join(map(_spell, values))})"
        case ast.Call(ast.Name("min" | "max" as name), values):
            return f"std::{name}<int64_t>({{{', '.join(map(_spell, values))}}})"
        case ast.List(values) | ast.Tuple(values):
            return f"Shape{{{', '.join(map(_spell, values))}}}"
        case ast.UnaryOp(sign, value) if type(sign) in _SIGNS:
            return _SIGNS[type(sign)] + _operand(value)
        case ast.BinOp(left, sign, right) if type(sign) in _FUNCTIONS:
            return f"native::{_FUNCTIONS[type(sign)]}({_spell(left)}, {_spell(right)})"
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            return f"{_operand(left)} {_SIGNS[type(sign)]} {_operand(right)}"
        case ast.BoolOp(sign, values):
            return f" {_SIGNS[type(sign)]} ".join(map(_operand, values))
        case ast.Compare(first, signs, others):
            return " && ".join(map(_comparison, [first, *others], signs, others))
        case ast.IfExp(condition, chosen, other):
            return f"{_operand(condition)} ? {_operand(chosen)} : {_operand(other)}"
    raise SpecError(f"{ast.unparse(node)!r} has no spelling in C++")


def _comparison(left: ast.expr, sign: ast.cmpop, right: ast.expr) -> str:
    match sign, right:
        case ast.Is() | ast.IsNot(), ast.Constant(None):
            return f"{'!' * isinstance(sign, ast.Is)}{_operand(left)}.has_value()"
        case ast.In(), ast.Tuple(values):
            return f"({' || '.join(_comparison(left, ast.Eq(), each) for each in values)})"
    if type(sign) not in _SIGNS:
        raise SpecError(
            f"{ast.unparse(ast.Compare(left, [sign], [right]))!r} has no spelling in C++"
        )
    return f"{_operand(left)} {_SIGNS[type(sign)]} {_operand(right)}"


def _operand(node: ast.expr) -> str:
    is_call = isinstance(node, ast.BinOp) and type(node.op) in _FUNCTIONS
    is_compound = isinstance(node, ast.BinOp | ast.BoolOp | ast.Compare | ast.IfExp | ast.UnaryOp)
    return f"({_spell(node)})" if is_compound and not is_call else _spell(node)
