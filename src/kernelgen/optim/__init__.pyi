# Derived from the specs by `python -m tests.dense.stub`. Do not edit.
# fmt: off
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor
from torch.amp import GradScaler

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.genscript import optimizers
from kernelgen.optim.combined import Combined as Combined
from kernelgen.optim.fused import FusedOptimizer as FusedOptimizer
from kernelgen.optim.fused import from_spec as from_spec
from kernelgen.optim.groups import Parameters

_Float = float | Tensor
_Int = int | Tensor

class _Options(TypedDict, total=False):
    bags: EmbeddingBags
    in_backward: bool
    scaler: GradScaler | None
    stochastic_rounding: bool
    seed: int | None
    state_dtypes: Mapping[str, torch.dtype | str] | None
    initial_states: Mapping[str, float] | None
    per_table: Mapping[int | str, Mapping[str, Any]] | None
    max_batches: int | None

class SGD(FusedOptimizer):
    """Plain gradient descent."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        weight_decay: _Float | None = None,
        **options: Unpack[_Options],
    ) -> None: ...

class MomentumSGD(FusedOptimizer):
    """Gradient descent with heavy-ball or Nesterov momentum."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        momentum: _Float = 0.9,
        weight_decay: _Float = 0.0,
        nesterov: bool = False,
        **options: Unpack[_Options],
    ) -> None: ...

class LARS(FusedOptimizer):
    """Momentum with a rate that keeps a step in proportion to the norm of the weights."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        momentum: _Float = 0.9,
        eta: _Float = 0.001,
        weight_decay: _Float = 0.0,
        **options: Unpack[_Options],
    ) -> None: ...

class Adagrad(FusedOptimizer):
    """Each weight's rate falls with the sum of its squared gradients."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        weight_decay: _Float | None = None,
        **options: Unpack[_Options],
    ) -> None: ...

class FTRL(FusedOptimizer):
    """Follow the regularised leader, in its proximal form. `l1` makes weights exactly zero."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        beta: _Float = 1.0,
        l1: _Float = 0.0,
        l2: _Float = 0.0,
        **options: Unpack[_Options],
    ) -> None: ...

class RowwiseAdagrad(FusedOptimizer):
    """Adagrad with one sum for each row."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        max_norm: _Float | None = None,
        weight_decay: _Float | None = None,
        weight_decay_mode: optimizers.Decay | str = "l2",
        **options: Unpack[_Options],
    ) -> None: ...

class GlobalDecayRowwiseAdagrad(FusedOptimizer):
    """Rowwise Adagrad whose decoupled decay also pays for the steps that a row sat out."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        max_norm: _Float | None = None,
        weight_decay: _Float = 0.0,
        start_iter: _Int = 0,
        lower_bound: _Float = 0.0,
        **options: Unpack[_Options],
    ) -> None: ...

class EMARowwiseAdagrad(FusedOptimizer):
    """Rowwise Adagrad in which each row's second half follows a moving average of its first."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        max_norm: _Float | None = None,
        weight_decay: _Float | None = None,
        step_ema: _Int = 10,
        step_start: _Int = 0,
        step_ema_coef: _Float = 0.6,
        weight_decay_mode: optimizers.Decay | str = "l2",
        **options: Unpack[_Options],
    ) -> None: ...

class EnsembleRowwiseAdagrad(FusedOptimizer):
    """Rowwise Adagrad with a moving average of the weights, which replaces them now and then."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        max_norm: _Float | None = None,
        weight_decay: _Float | None = None,
        step_ema: _Int = 10000,
        step_swap: _Int = 10000,
        step_start: _Int = 0,
        step_ema_coef: _Float = 0.6,
        weight_decay_mode: optimizers.Decay | str = "l2",
        reset_average: bool = False,
        **options: Unpack[_Options],
    ) -> None: ...

class CounterRowwiseAdagrad(FusedOptimizer):
    """Rowwise Adagrad whose rate and decay depend on how often a row is seen."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        weight_decay: _Float = 0.0,
        counter_halflife: _Int = -1,
        adjustment_ub: _Float = 1.0,
        tail_id_threshold: _Float = 0.0,
        max_counter_update_freq: _Int = 1000,
        adjustment_iter: _Int = -1,
        learning_rate_mode: optimizers.RateMode | str = "equal",
        threshold_is_ratio: bool = False,
        weight_decay_mode: optimizers.CounterDecay | str = "l2",
        **options: Unpack[_Options],
    ) -> None: ...

class CowClipRowwiseAdagrad(FusedOptimizer):
    """Rowwise Adagrad that bounds a row's gradient by its count times the norm of its weights."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        weight_decay: _Float = 0.0,
        counter_halflife: _Int = -1,
        weight_norm_coefficient: _Float = 1.0,
        lower_bound: _Float = 1e-05,
        weight_decay_mode: optimizers.Decay | str = "l2",
        **options: Unpack[_Options],
    ) -> None: ...

class RowwiseRMSprop(FusedOptimizer):
    """Rowwise RMSprop with adaptive regularisation: a row shrinks by how long it sat out."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        ema_beta: _Float = 0.99,
        ar_alpha: _Float = 0.0,
        min_shrinkage: _Float = 0.1,
        **options: Unpack[_Options],
    ) -> None: ...

class Adam(FusedOptimizer):
    """Adam with decoupled weight decay."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        beta1: _Float = 0.9,
        beta2: _Float = 0.999,
        weight_decay: _Float = 0.0,
        betas: Sequence[_Float] = ...,
        **options: Unpack[_Options],
    ) -> None: ...

class RowwiseBiasAdam(FusedOptimizer):
    """Adam whose bias correction counts each row's own updates."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        beta1: _Float = 0.9,
        beta2: _Float = 0.999,
        weight_decay: _Float = 0.0,
        betas: Sequence[_Float] = ...,
        **options: Unpack[_Options],
    ) -> None: ...

class PartialRowwiseAdam(FusedOptimizer):
    """Adam with one second moment for each row."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        beta1: _Float = 0.9,
        beta2: _Float = 0.999,
        weight_decay: _Float = 0.0,
        betas: Sequence[_Float] = ...,
        **options: Unpack[_Options],
    ) -> None: ...

class LAMB(FusedOptimizer):
    """Adam's direction, scaled to the norm of the weights."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        beta1: _Float = 0.9,
        beta2: _Float = 0.999,
        weight_decay: _Float = 0.0,
        betas: Sequence[_Float] = ...,
        **options: Unpack[_Options],
    ) -> None: ...

class PartialRowwiseLAMB(FusedOptimizer):
    """LAMB with one second moment for each row."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        beta1: _Float = 0.9,
        beta2: _Float = 0.999,
        weight_decay: _Float = 0.0,
        betas: Sequence[_Float] = ...,
        **options: Unpack[_Options],
    ) -> None: ...

class Lion(FusedOptimizer):
    """Moves each weight by `lr`, against the sign of a blend of its momentum and gradient."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.0001,
        *,
        max_gradient: _Float | None = None,
        beta1: _Float = 0.9,
        beta2: _Float = 0.99,
        weight_decay: _Float = 0.0,
        betas: Sequence[_Float] = ...,
        **options: Unpack[_Options],
    ) -> None: ...

class RMSprop(FusedOptimizer):
    """Each weight's rate falls with a moving average of its squared gradients."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.01,
        *,
        max_gradient: _Float | None = None,
        alpha: _Float = 0.99,
        eps: _Float = 1e-08,
        weight_decay: _Float = 0.0,
        momentum: _Float | None = None,
        centered: bool = False,
        **options: Unpack[_Options],
    ) -> None: ...

class NAdam(FusedOptimizer):
    """Adam with Nesterov momentum, which warms up from half of `beta1`."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.002,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        beta1: _Float = 0.9,
        beta2: _Float = 0.999,
        weight_decay: _Float = 0.0,
        momentum_decay: _Float = 0.004,
        betas: Sequence[_Float] = ...,
        decoupled_weight_decay: bool = False,
        **options: Unpack[_Options],
    ) -> None: ...

class RAdam(FusedOptimizer):
    """Adam whose rate is rectified for the variance's uncertainty. It begins as plain momentum."""
    def __init__(
        self,
        params: Parameters = ...,
        lr: _Float = 0.001,
        *,
        max_gradient: _Float | None = None,
        eps: _Float = 1e-08,
        beta1: _Float = 0.9,
        beta2: _Float = 0.999,
        weight_decay: _Float = 0.0,
        betas: Sequence[_Float] = ...,
        decoupled_weight_decay: bool = False,
        **options: Unpack[_Options],
    ) -> None: ...
