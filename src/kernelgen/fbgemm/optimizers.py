"""Chooses the fused optimizer, and its options, that FBGEMM's arguments describe."""

import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from kernelgen import optim
from kernelgen.fbgemm import options
from kernelgen.fbgemm.base import float_type, unsupported
from kernelgen.fbgemm.enums import (
    CounterWeightDecayMode,
    EmbOptimType,
    LearningRateMode,
    StepMode,
    WeightDecayMode,
)
from kernelgen.optim.fused import FusedOptimizer, from_spec

Choice = tuple[type[FusedOptimizer], dict[str, Any]]

# The constructor's numbers. A spec's field of the same name takes one; its `lr` is `learning_rate`.
NUMBERS = (
    *("learning_rate", "eps", "momentum", "weight_decay", "eta", "beta1", "beta2", "max_norm"),
    *("ar_alpha", "ema_beta", "min_shrinkage"),
)

_SPEC_NAMES = {
    EmbOptimType.EXACT_SGD: "SGD",
    EmbOptimType.EXACT_ADAGRAD: "Adagrad",
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: "RowwiseAdagrad",
    EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD: "EMARowwiseAdagrad",
    EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD: "EnsembleRowwiseAdagrad",
    EmbOptimType.ROWWISE_RMSPROP_AR: "RowwiseRMSprop",
    EmbOptimType.ADAM: "Adam",
    EmbOptimType.PARTIAL_ROWWISE_ADAM: "PartialRowwiseAdam",
    EmbOptimType.LAMB: "LAMB",
    EmbOptimType.PARTIAL_ROWWISE_LAMB: "PartialRowwiseLAMB",
    EmbOptimType.LARS_SGD: "LARS",
}


class Default(float):
    """An argument that was left out, so that a user's own spec keeps its own default."""


def choose(given: SimpleNamespace, fields: Mapping[str, Any]) -> Choice:
    """`given` has the constructor's arguments, and `fields` the keywords that are not FBGEMM's."""
    numbers = {name.replace("learning_rate", "lr"): getattr(given, name) for name in NUMBERS}
    if isinstance(given.optimizer, type):
        own: Any = given.optimizer
        kind = own if hasattr(own, "declared") else from_spec(own)
        chosen = {name: value for name, value in numbers.items() if not isinstance(value, Default)}
        if (mode := WeightDecayMode(given.weight_decay_mode)) is not WeightDecayMode.NONE:
            chosen["weight_decay_mode"] = mode.name
    elif fields:
        raise TypeError(f"got an unexpected keyword argument {next(iter(fields))!r}")
    else:
        kind, chosen = _built_in(given, {name: float(value) for name, value in numbers.items()})
    if given.gradient_clipping:
        chosen["max_gradient"] = given.max_gradient
    dtypes = (given.optimizer_state_dtypes or {}).items()
    chosen["state_dtypes"] = {name: float_type("optimizer_state_dtypes", t) for name, t in dtypes}
    return kind, {**chosen, **fields}


def _built_in(given: SimpleNamespace, numbers: dict[str, float]) -> Choice:
    optimizer, mode = EmbOptimType(given.optimizer), WeightDecayMode(given.weight_decay_mode)
    if optimizer not in _SPEC_NAMES:
        known = ", ".join(each.name for each in _SPEC_NAMES)
        raise NotImplementedError(f"optimizer {optimizer.name} has no kernel; these do: {known}")
    name, own = _variant(given, optimizer, mode)
    kind: type[FusedOptimizer] = getattr(optim, name)
    taken = {each.name for each in kind.declared.hyper_parameters}
    if not numbers["max_norm"]:
        taken.discard("max_norm")
    is_plain = name in ("SGD", "Adagrad", "RowwiseAdagrad") and not own
    if is_plain or own.get("weight_decay_mode") == "NONE":
        taken.discard("weight_decay")
    for unused in ("weight_decay", "max_norm"):
        if numbers[unused] and unused not in taken:
            message = f"as in FBGEMM, {optimizer.name} in mode {mode.name} ignores {unused}"
            warnings.warn(message, stacklevel=4)
    return kind, {key: value for key, value in numbers.items() if key in taken} | own


def _variant(
    given: SimpleNamespace, optimizer: EmbOptimType, mode: WeightDecayMode
) -> tuple[str, dict[str, Any]]:
    """The name of the spec, and its fields but for `NUMBERS`."""
    extra = given.extra_optimizer_config or options.UserEnabledConfigDefinition()
    unsupported(use_writeback_bwd_prehook=extra.use_writeback_bwd_prehook)
    if extra.use_rowwise_bias_correction:
        if optimizer is not EmbOptimType.ADAM:
            raise ValueError("use_rowwise_bias_correction needs OptimType.ADAM")
        optimizer_name = "RowwiseBiasAdam"
    else:
        optimizer_name = _SPEC_NAMES[optimizer]
    for own_mode, argument, convert in _DECAY_VARIANTS:
        definition = getattr(given, argument)
        if mode is own_mode and definition and optimizer is EmbOptimType.EXACT_ROWWISE_ADAGRAD:
            return convert(definition)
        if mode is own_mode or (definition and own_mode is not WeightDecayMode.DECOUPLE_GLOBAL):
            needs = f"weight_decay_mode={own_mode.name} and EXACT_ROWWISE_ADAGRAD"
            raise ValueError(f"{argument}, {needs} go together")
    if not optimizer_name.endswith("RowwiseAdagrad"):
        return optimizer_name, {}
    fields: dict[str, Any] = {"weight_decay_mode": mode.name}
    if optimizer_name == "RowwiseAdagrad" and mode is WeightDecayMode.NONE:
        fields = {}  # the variant that an install has compiled
    if optimizer is EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD:
        fields |= vars(given.emainplace_mode or options.EmainplaceModeDefinition())
    if optimizer is EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD:
        fields |= vars(given.ensemble_mode or options.EnsembleModeDefinition())
        fields["reset_average"] = StepMode(fields.pop("step_mode")) is StepMode.NONE
    return optimizer_name, fields


def _counter(given: options.CounterBasedRegularizationDefinition) -> tuple[str, dict[str, Any]]:
    return "CounterRowwiseAdagrad", {
        "weight_decay_mode": CounterWeightDecayMode(given.counter_weight_decay_mode).name,
        "learning_rate_mode": LearningRateMode(given.learning_rate_mode).name,
        "counter_halflife": given.counter_halflife,
        "adjustment_iter": given.adjustment_iter,
        "adjustment_ub": given.adjustment_ub,
        "tail_id_threshold": given.tail_id_threshold.val,
        "threshold_is_ratio": bool(given.tail_id_threshold.is_ratio),
        "max_counter_update_freq": given.max_counter_update_freq,
    }


def _cowclip(given: options.CowClipDefinition) -> tuple[str, dict[str, Any]]:
    mode = CounterWeightDecayMode(given.counter_weight_decay_mode)
    unsupported(counter_weight_decay_mode=mode is CounterWeightDecayMode.ADAGRADW)
    return "CowClipRowwiseAdagrad", {
        "weight_decay_mode": mode.name,
        "counter_halflife": given.counter_halflife,
        "weight_norm_coefficient": given.weight_norm_coefficient,
        "lower_bound": given.lower_bound,
    }


def _global_decay(given: options.GlobalWeightDecayDefinition) -> tuple[str, dict[str, Any]]:
    return "GlobalDecayRowwiseAdagrad", dict(vars(given))


_DECAY_VARIANTS = (
    (WeightDecayMode.COUNTER, "counter_based_regularization", _counter),
    (WeightDecayMode.COWCLIP, "cowclip_regularization", _cowclip),
    (WeightDecayMode.DECOUPLE_GLOBAL, "global_weight_decay", _global_decay),
)
