"""Chooses the fused optimizer, and its options, that FBGEMM's arguments describe."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelgen.fbgemm import options
from kernelgen.fbgemm.base import float_type, unsupported
from kernelgen.fbgemm.enums import (
    CounterWeightDecayMode,
    EmbOptimType,
    LearningRateMode,
    SparseType,
    StepMode,
    WeightDecayMode,
)
from kernelgen.genscript import optimizers as specs
from kernelgen.optim import FusedOptimizer, from_spec

_Variant = tuple[type, dict[str, Any]]  # a spec, and values for its fields

_SPECS: dict[EmbOptimType, type] = {
    EmbOptimType.EXACT_SGD: specs.SGD,
    EmbOptimType.EXACT_ADAGRAD: specs.Adagrad,
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: specs.RowwiseAdagrad,
    EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD: specs.EMARowwiseAdagrad,
    EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD: specs.EnsembleRowwiseAdagrad,
    EmbOptimType.ROWWISE_RMSPROP_AR: specs.RowwiseRMSprop,
    EmbOptimType.ADAM: specs.Adam,
    EmbOptimType.PARTIAL_ROWWISE_ADAM: specs.PartialRowwiseAdam,
    EmbOptimType.LAMB: specs.LAMB,
    EmbOptimType.PARTIAL_ROWWISE_LAMB: specs.PartialRowwiseLAMB,
    EmbOptimType.LARS_SGD: specs.LARS,
}
COUNTER_SPECS = (specs.CounterRowwiseAdagrad, specs.CowClipRowwiseAdagrad)
_PLAIN_SPECS = (specs.SGD, specs.Adagrad, specs.RowwiseAdagrad)  # these decay only in some mode
SPECS_SAVED_WITHOUT_STEP = (*_PLAIN_SPECS, specs.LARS, *COUNTER_SPECS)


class Default(float):
    """An argument that was left out, so that a user's own spec keeps its own default."""


@dataclass(frozen=True)
class OptimizerConfig:
    """The training adapter's arguments that describe its optimizer."""

    optimizer: EmbOptimType | type
    numbers: Mapping[str, float]  # a spec's field of the same name takes one
    max_gradient: float | None
    weight_decay_mode: WeightDecayMode
    state_dtypes: Mapping[str, SparseType]
    counter_based_regularization: options.CounterBasedRegularizationDefinition | None
    cowclip_regularization: options.CowClipDefinition | None
    global_weight_decay: options.GlobalWeightDecayDefinition | None
    emainplace: options.EmainplaceModeDefinition
    ensemble: options.EnsembleModeDefinition
    extra: options.UserEnabledConfigDefinition
    fields: Mapping[str, Any]  # the keywords that are not FBGEMM's


def choose(given: OptimizerConfig) -> tuple[type[FusedOptimizer], dict[str, Any]]:
    if isinstance(given.optimizer, type):
        own: Any = given.optimizer
        kind = own if issubclass(own, FusedOptimizer) else from_spec(own)
        chosen: dict[str, Any] = {k: v for k, v in given.numbers.items() if type(v) is not Default}
        if given.weight_decay_mode is not WeightDecayMode.NONE:
            chosen["weight_decay_mode"] = given.weight_decay_mode.name
    elif given.fields:
        raise TypeError(f"got an unexpected keyword argument {next(iter(given.fields))!r}")
    else:
        kind, chosen = _built_in(given, given.optimizer)
    if given.max_gradient is not None:
        chosen["max_gradient"] = given.max_gradient
    dtypes = given.state_dtypes.items()
    chosen["state_dtypes"] = {name: float_type("optimizer_state_dtypes", t) for name, t in dtypes}
    return kind, {**chosen, **given.fields}


def _built_in(
    given: OptimizerConfig, optimizer: EmbOptimType
) -> tuple[type[FusedOptimizer], dict[str, Any]]:
    if optimizer not in _SPECS:
        known = ", ".join(each.name for each in _SPECS)
        raise NotImplementedError(f"optimizer {optimizer.name} has no kernel; these do: {known}")
    spec, own = _variant(given, optimizer)
    kind, numbers, mode = from_spec(spec), given.numbers, given.weight_decay_mode
    taken = {each.name for each in kind.declared.hyper_parameters}
    if not numbers["max_norm"]:
        taken.discard("max_norm")
    if (spec in _PLAIN_SPECS and not own) or own.get("weight_decay_mode") == "NONE":
        taken.discard("weight_decay")
    for unused in ("weight_decay", "max_norm"):
        if numbers[unused] and unused not in taken:
            message = f"as in FBGEMM, {optimizer.name} in mode {mode.name} ignores {unused}"
            warnings.warn(message, stacklevel=4)
    return kind, {key: float(value) for key, value in numbers.items() if key in taken} | own


def _variant(given: OptimizerConfig, optimizer: EmbOptimType) -> _Variant:
    """The fields that it returns are those that `given.numbers` does not have."""
    spec, mode = _SPECS[optimizer], given.weight_decay_mode
    unsupported(use_writeback_bwd_prehook=given.extra.use_writeback_bwd_prehook)
    if given.extra.use_rowwise_bias_correction:
        if spec is not specs.Adam:
            raise ValueError("use_rowwise_bias_correction needs OptimType.ADAM")
        spec = specs.RowwiseBiasAdam
    for own_mode, argument, convert in _DECAY_VARIANTS:
        definition = getattr(given, argument)
        if mode is own_mode and definition and spec is specs.RowwiseAdagrad:
            return convert(definition)
        if mode is own_mode or (definition and own_mode is not WeightDecayMode.DECOUPLE_GLOBAL):
            needs = f"weight_decay_mode={own_mode.name} and EXACT_ROWWISE_ADAGRAD"
            raise ValueError(f"{argument}, {needs} go together")
    # With no mode, RowwiseAdagrad keeps its default switches, which an install has compiled.
    is_default = spec is specs.RowwiseAdagrad and mode is WeightDecayMode.NONE
    if is_default or not issubclass(spec, specs.RowwiseAdagrad):
        return spec, {}
    fields: dict[str, Any] = {"weight_decay_mode": mode.name}
    if spec is specs.EMARowwiseAdagrad:
        fields |= vars(given.emainplace)
    if spec is specs.EnsembleRowwiseAdagrad:
        fields |= vars(given.ensemble)
        fields["reset_average"] = StepMode(fields.pop("step_mode")) is StepMode.NONE
    return spec, fields


def _counter(given: options.CounterBasedRegularizationDefinition) -> _Variant:
    return specs.CounterRowwiseAdagrad, {
        "weight_decay_mode": CounterWeightDecayMode(given.counter_weight_decay_mode).name,
        "learning_rate_mode": LearningRateMode(given.learning_rate_mode).name,
        "counter_halflife": given.counter_halflife,
        "adjustment_iter": given.adjustment_iter,
        "adjustment_ub": given.adjustment_ub,
        "tail_id_threshold": given.tail_id_threshold.val,
        "threshold_is_ratio": bool(given.tail_id_threshold.is_ratio),
        "max_counter_update_freq": given.max_counter_update_freq,
    }


def _cowclip(given: options.CowClipDefinition) -> _Variant:
    mode = CounterWeightDecayMode(given.counter_weight_decay_mode)
    unsupported(counter_weight_decay_mode=mode is CounterWeightDecayMode.ADAGRADW)
    return specs.CowClipRowwiseAdagrad, {
        "weight_decay_mode": mode.name,
        "counter_halflife": given.counter_halflife,
        "weight_norm_coefficient": given.weight_norm_coefficient,
        "lower_bound": given.lower_bound,
    }


def _global_decay(given: options.GlobalWeightDecayDefinition) -> _Variant:
    return specs.GlobalDecayRowwiseAdagrad, dict(vars(given))


_DECAY_VARIANTS = (
    (WeightDecayMode.COUNTER, "counter_based_regularization", _counter),
    (WeightDecayMode.COWCLIP, "cowclip_regularization", _cowclip),
    (WeightDecayMode.DECOUPLE_GLOBAL, "global_weight_decay", _global_decay),
)
