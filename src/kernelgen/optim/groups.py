"""Param groups, which may hold tables and dense parameters together."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.embedding.param_groups import ParamGroup
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.optim.dense_state import DenseState

Parameters = (
    EmbeddingBags | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Mapping[str, Any]]
)
# A group may hold any key, as in torch. These would look like options that had been accepted.
_OF_TORCH = (
    *("lr_decay", "weight_decay", "momentum", "dampening", "nesterov", "betas", "amsgrad"),
    *("centered", "maximize", "initial_accumulator_value"),
)


class Group(ParamGroup):
    """As the user sees it. It passes its numbers on to a mirror beside each of its kernels."""

    def __init__(self, values: Mapping[str, Any], rule: Optimizer) -> None:
        self.mirrors: list[ParamGroup] = []
        self.modules: list[EmbeddingBags] = []  # given in place of their tables, until attached
        self.dense_states: list[DenseState] = []  # so that a group can be taken out and put back
        super().__init__(values, rule, ())

    @property
    def numbers(self) -> dict[str, Any]:
        return {name: self[name] for name in self._columns}

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "betas" and has_betas(self._rule):
            return self.update(without_betas({name: value}, self._rule))
        super().__setitem__(name, value)
        for mirror in self.mirrors if name in self._columns else ():
            mirror[name] = value

    def __missing__(self, name: str) -> Any:
        """torch's cyclic schedulers know `beta1` and `beta2` only as a pair."""
        if name == "betas" and has_betas(self._rule):
            return self["beta1"], self["beta2"]
        raise KeyError(name)


def field_names(rule: Optimizer) -> list[str]:
    return [each.name for each in rule.hyper_parameters] + [each.name for each in rule.switches]


def has_betas(rule: Optimizer) -> bool:
    names = {each.name for each in rule.hyper_parameters}
    return names >= {"beta1", "beta2"} and "betas" not in names


def without_betas(values: Mapping[str, Any], rule: Optimizer) -> dict[str, Any]:
    """With `beta1` and `beta2` in place of torch's pair."""
    values = dict(values)
    if "betas" in values and has_betas(rule):
        pair = values.pop("betas")
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise ValueError(f"betas must be two numbers, got {pair!r}")
        for name, beta in zip(("beta1", "beta2"), pair, strict=True):
            if values.setdefault(name, beta) is not beta and values[name] != beta:
                raise TypeError("give either betas, or beta1 and beta2")
    return values


def as_groups(params: Parameters) -> list[Mapping[str, Any]]:
    if isinstance(params, EmbeddingBags):
        return [{"params": params}]
    given = _in_order(params)
    if not given:
        raise ValueError("the optimizer got an empty parameter list")
    return given if isinstance(given[0], Mapping) else [{"params": given}]


def set_by_all(given: Sequence[Any], rule: Optimizer) -> dict[str, Any]:
    """The numbers that may be None, but that every group gives. They choose the kernel."""
    return {
        setting.name: given[0][setting.name]
        for setting in rule.hyper_parameters
        if setting.is_optional
        and all(isinstance(g, Mapping) and g.get(setting.name) is not None for g in given)
    }


def complete(given: Mapping[str, Any], defaults: Mapping[str, Any], rule: Optimizer) -> Group:
    """A user's group, with its parameters as a list and a value for every number."""
    if not isinstance(given, Mapping) or "params" not in given:
        raise TypeError(f'a param group is a dict with the key "params", got {given!r:.80}')
    values = without_betas(given, rule)
    for name in _OF_TORCH:
        if name in values and name not in field_names(rule) and values[name]:
            raise TypeError(f"{rule.name} has no option {name!r}, which a param group sets")
    params = values["params"]
    if isinstance(params, EmbeddingBags):
        params.engine.refuse_sharding()
        params.engine.refresh()
        params = params.engine.store.parameters()
    params = [params] if isinstance(params, Tensor) else _in_order(params)
    if params and all(isinstance(each, tuple) and len(each) == 2 for each in params):
        values["param_names"], params = map(list, zip(*params, strict=True))
    for each in params:
        if not isinstance(each, Tensor):
            raise TypeError(f"an optimizer trains tensors, got {type(each).__name__}")
    return Group({**defaults, **values, "params": params}, rule)


def take_out(group: Group, parameters: Iterable[Tensor]) -> dict[str, list[Any]]:
    """Remove these from the group, and return the entries that they had in its lists."""
    leaving = set(map(id, parameters))
    leaves = [id(each) in leaving for each in group["params"]]
    taken = {}
    for key in {"params", "param_names"} & group.keys():
        pairs = list(zip(group[key], leaves, strict=True))
        taken[key] = [each for each, is_leaving in pairs if is_leaving]
        group[key][:] = [each for each, is_leaving in pairs if not is_leaving]
    return taken


def _in_order(given: Any) -> list[Any]:
    if isinstance(given, nn.ParameterList):
        return list(given)
    if isinstance(given, nn.Module | Tensor | Mapping | str) or not isinstance(given, Iterable):
        raise TypeError(
            "a fused optimizer takes an EmbeddingBags, parameters as model.parameters() gives "
            f"them, or a list of param groups; got {type(given).__name__}"
        )
    if isinstance(given, set | frozenset):
        raise TypeError(
            "a set of parameters has no fixed order, which checkpoints need; use a list"
        )
    return list(given)
