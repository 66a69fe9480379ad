"""Chooses the fused optimizer, and its options, that FBGEMM's arguments describe."""

import warnings
from collections.abc import Mapping
from typing import Any

from kernelgen.fbgemm import options
from kernelgen.fbgemm.base import unsupported
from kernelgen.fbgemm.enums import (
    CounterWeightDecayMode,
    EmbOptimType,
    LearningRateMode,
    StepMode,
    WeightDecayMode,
)
from kernelgen.genscript import optimizers as specs
from kernelgen.optim import FusedOptimizer, from_spec
from kernelgen.optim.checkpoint import RULE

_Choice = tuple[type[FusedOptimizer], dict[str, Any]]  # a class, and keywords for it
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
_MODES: dict[type, str] = {
    specs.CounterRowwiseAdagrad: "COUNTER",
    specs.CowClipRowwiseAdagrad: "COWCLIP",
    specs.GlobalDecayRowwiseAdagrad: "DECOUPLE_GLOBAL",
}
_PLAIN_SPECS = (specs.SGD, specs.Adagrad, specs.RowwiseAdagrad)  # these decay only in some mode
SPECS_SAVED_WITHOUT_STEP = (*_PLAIN_SPECS, specs.LARS, *COUNTER_SPECS)


class Default(float):
    """An argument that was left out, so that a user's own spec keeps its own default."""


def own_optimizer(optimizer: Any, numbers: Mapping[str, float], mode: WeightDecayMode) -> _Choice:
    """For a spec, or a class of `kernelgen.optim`. It gets only what the caller gave."""
    fields: dict[str, Any] = {k: v for k, v in numbers.items() if type(v) is not Default}
    if mode is not WeightDecayMode.NONE:
        fields["weight_decay_mode"] = mode.name
    return optimizer if issubclass(optimizer, FusedOptimizer) else from_spec(optimizer), fields


def built_in_optimizer(
    optimizer: EmbOptimType, numbers: Mapping[str, float], mode: WeightDecayMode, **definitions: Any
) -> _Choice:
    """A field takes the number of its name. `definitions` are the arguments of `options` types."""
    if optimizer not in _SPECS:
        known = ", ".join(each.name for each in _SPECS)
        raise NotImplementedError(f"optimizer {optimizer.name} has no kernel; these do: {known}")
    spec, own = _variant(_SPECS[optimizer], mode, definitions)
    kind = from_spec(spec)
    taken = {each.name for each in kind.declared.hyper_parameters}
    if not numbers["max_norm"]:
        taken.discard("max_norm")
    if (spec in _PLAIN_SPECS and not own) or own.get("weight_decay_mode") == "NONE":
        taken.discard("weight_decay")
    for unused in ("weight_decay", "max_norm"):
        if numbers[unused] and unused not in taken:
            message = f"as in FBGEMM, {optimizer.name} in mode {mode.name} ignores {unused}"
            warnings.warn(message, stacklevel=3)
    return kind, {key: float(value) for key, value in numbers.items() if key in taken} | own


def settings_of(fused: FusedOptimizer) -> options.OptimizerArgs:
    """As they are now, under FBGEMM's names."""
    spec, group = fused.rule.rule, fused.param_groups[0]
    found = {k: group[k] for k in options.OptimizerArgs._fields if group.get(k) is not None}
    switches = group[RULE]["switches"]
    decay = switches.get("weight_decay_mode", "NONE")
    if decay not in CounterWeightDecayMode.__members__:  # a user's own spec may have other modes
        decay = "NONE"
    mode = WeightDecayMode[_MODES.get(spec, "NONE" if decay == "ADAGRADW" else decay)]
    is_counted = spec in COUNTER_SPECS
    if not group.get("weight_decay") and spec not in _MODES:
        mode = WeightDecayMode.NONE  # the spec's default switch then stands for no decay
    rate = LearningRateMode[switches["learning_rate_mode"] if spec is COUNTER_SPECS[0] else "EQUAL"]
    if spec is specs.GlobalDecayRowwiseAdagrad:
        del found["lower_bound"]  # here the name is CowClip's
    return options.OptimizerArgs(
        **found,
        stochastic_rounding=fused.updater.state.stochastic_rounding,
        gradient_clipping="max_gradient" in found,
        weight_decay_mode=(CounterWeightDecayMode[decay] if is_counted else mode).value,
        learning_rate_mode=rate.value,
        is_tail_id_thresh_ratio=int(bool(switches.get("threshold_is_ratio"))),
        regularization_mode=mode.value,
        use_rowwise_bias_correction=spec is specs.RowwiseBiasAdam,
    )


def _variant(spec: type, mode: WeightDecayMode, definitions: Mapping[str, Any]) -> _Variant:
    """The fields that it returns are those that no number stands for."""
    extra = definitions["extra_optimizer_config"] or options.UserEnabledConfigDefinition()
    unsupported(use_writeback_bwd_prehook=extra.use_writeback_bwd_prehook)
    if extra.use_rowwise_bias_correction:
        if spec is not specs.Adam:
            raise ValueError("use_rowwise_bias_correction needs OptimType.ADAM")
        spec = specs.RowwiseBiasAdam
    for own_mode, argument, convert in _DECAY_VARIANTS:
        definition = definitions[argument]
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
        fields |= vars(definitions["emainplace_mode"] or options.EmainplaceModeDefinition())
    if spec is specs.EnsembleRowwiseAdagrad:
        fields |= vars(definitions["ensemble_mode"] or options.EnsembleModeDefinition())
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
