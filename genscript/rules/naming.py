"""Names the values of a traced program, so that its rendered code reads like the spec."""

from kernelgen.genscript.rules.expressions import INPUTS, Value
from kernelgen.genscript.rules.model import identifier
from kernelgen.genscript.rules.watching import Vocabulary

_LONGEST = 36
_NUMBERS: dict[object, str] = {0: "zero", 0.5: "half", 1: "one", 2: "two"}
_PHRASES = {
    "add": "{}_plus_{}",
    "subtract": "{}_minus_{}",
    "multiply": "{}_times_{}",
    "divide": "{}_over_{}",
    "floor_divide": "floor_{}_over_{}",
    "remainder": "{}_mod_{}",
    "power": "{}_to_the_{}",
    "less": "{}_below_{}",
    "less_equal": "{}_at_most_{}",
    "equal": "{}_is_{}",
    "not_equal": "{}_is_not_{}",
    "both": "{}_and_{}",
    "either": "{}_or_{}",
    "negate": "not_{}",
    "minimum": "min_{}_{}",
    "maximum": "max_{}_{}",
    "where": "chosen_{1}",
    **dict.fromkeys(("to_float", "to_int", "to_bool", "broadcast", "same"), "{}"),
}


def name_values(
    values: list[Value], wanted: list[Value], vocabularies: list[Vocabulary]
) -> dict[Value, str]:
    """`values` has operands first. Names end in an underscore, unlike a keyword or a template's."""
    given = {value: name for each in vocabularies for value, name in each.results.items()}
    given |= {value: name for each in vocabularies for value, name in each.variables.items()}
    phrases: dict[Value, str] = {}
    for value in values:
        # An optimizer's field keeps its name inside any helper.
        is_given = value in given and (value.operands or value.op in INPUTS)
        phrases[value] = given[value] if is_given else _describe(value, phrases)
    names: dict[Value, str] = {}
    for value in wanted:
        stem = name = identifier(phrases[value]).rstrip("_")
        copies = 1
        while f"{name}_" in names.values():
            copies += 1
            name = f"{stem}_{copies}"
        names[value] = f"{name}_"
    return names


def _describe(value: Value, phrases: dict[Value, str]) -> str:
    """What a value is made of, in words."""
    if value.op == "constant":
        is_flag = isinstance(value.payload, bool)
        return str(value.payload).lower() if is_flag else _NUMBERS.get(value.payload, "constant")
    if not value.operands:
        return str(value.payload or value.op)
    parts = [phrases[operand] for operand in value.operands]
    if value.op == "multiply" and value.operands[0] is value.operands[1]:
        phrase = f"{parts[0]}_squared"
    elif value.op == "divide" and parts[0] == "one":
        phrase = f"inverse_{parts[1]}"
    else:
        phrase = _PHRASES.get(value.op, f"{value.op}_{{}}").format(*parts)
    if len(phrase) <= _LONGEST or value.op.startswith("to_"):
        return phrase
    subjects = (phrases[each] for each in value.operands if each.op != "constant")
    return f"{min(subjects, key=len, default='constant').removesuffix('_term')}_term"
