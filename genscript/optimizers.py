"""The built-in optimizers. `w` is a row's weights, and `g` the sum of its gradients.

A norm with `whole=True` is that of a dense tensor, or of a table's row.
"""

from enum import Enum, auto

from kernelgen.genscript import spec
from kernelgen.genscript.rules.expressions import Operand
from kernelgen.genscript.spec import Clipped, PerElement, PerRow, PerTable, Value


class Decay(Enum):
    NONE = auto()
    L2 = auto()  # added to the gradient
    DECOUPLE = auto()  # applied to the weights


class CounterDecay(Enum):
    NONE = auto()
    L2 = auto()
    DECOUPLE = auto()
    ADAGRADW = auto()


class RateMode(Enum):
    EQUAL = auto()
    TAIL_ID_LR_INCREASE = auto()
    TAIL_ID_LR_DECREASE = auto()
    COUNTER_SGD = auto()


def _steps_since(previous: Value) -> Value:
    """Since a row's last update, or 1 if it has had none."""
    return spec.where(previous == 0, 1, spec.step - previous)


def _is_due(period: Operand) -> Value:
    return spec.step % period == 0


@spec.optimizer
class SGD(Clipped):
    """Plain gradient descent."""

    lr: float = 0.01
    weight_decay: float | None = spec.limited(None)

    def update(self, w: Value, g: Value) -> Value:
        return w - self.lr * (g if self.weight_decay is None else g + self.weight_decay * w)


@spec.optimizer
class MomentumSGD(Clipped):
    """Gradient descent with heavy-ball or Nesterov momentum."""

    lr: float = 0.01
    momentum: float = spec.limited(0.9)
    weight_decay: float = spec.limited(0.0)
    nesterov: bool = False
    momentum1: PerElement

    def update(self, w: Value, g: Value) -> Value:
        g = g + self.weight_decay * w
        self.momentum1 = self.momentum * self.momentum1 + g
        direction = g + self.momentum * self.momentum1 if self.nesterov else self.momentum1
        return w - self.lr * direction


@spec.optimizer
class LARS(Clipped):
    """Momentum with a rate that keeps a step in proportion to the norm of the weights."""

    lr: float = 0.01
    momentum: float = spec.limited(0.9)
    eta: float = spec.limited(0.001)
    weight_decay: float = spec.limited(0.0)
    momentum1: PerElement

    def update(self, w: Value, g: Value) -> Value:
        size, slope = spec.norm(w, whole=True), spec.norm(g, whole=True)
        ratio = self.eta * size / (slope + self.weight_decay * size)
        rate = self.lr * spec.where((size > 0) & (slope + self.weight_decay * size > 0), ratio, 1)
        self.momentum1 = self.momentum * self.momentum1 + rate * (g + self.weight_decay * w)
        return w - self.momentum1


@spec.optimizer
class Adagrad(Clipped):
    """Each weight's rate falls with the sum of its squared gradients."""

    lr: float = 0.01
    eps: float = 1e-8
    weight_decay: float | None = spec.limited(None)
    momentum1: PerElement

    def update(self, w: Value, g: Value) -> Value:
        if self.weight_decay is not None:
            g = g + self.weight_decay * w
        self.momentum1 += g * g
        return w - self.lr * g / (spec.sqrt(self.momentum1) + self.eps)


@spec.optimizer
class FTRL(Clipped):
    """Follow the regularised leader, in its proximal form. `l1` makes weights exactly zero."""

    lr: float = 0.01
    beta: float = spec.limited(1.0)
    l1: float = spec.limited(0.0)
    l2: float = spec.limited(0.0)
    squares: PerElement
    linear: PerElement

    def update(self, w: Value, g: Value) -> Value:
        before = spec.sqrt(self.squares)
        self.squares += g * g
        after = spec.sqrt(self.squares)
        # `linear` is the paper's z times the rate, so that a rate of 0 divides nothing.
        self.linear += self.lr * g - (after - before) * w
        excess = self.linear - spec.clamp(self.linear, -self.lr * self.l1, self.lr * self.l1)
        return spec.where(excess == 0, 0, -excess / (self.beta + after + self.lr * self.l2))


class _Rowwise(Clipped):
    """Adagrad's rate, with one sum for each row."""

    lr: float = 0.01
    eps: float = 1e-8
    momentum1: PerRow

    def adapted_rate(self, g: Value) -> Value:
        self.momentum1 += spec.mean(g * g)
        return self.lr / (spec.sqrt(self.momentum1) + self.eps)


class _Bounded(_Rowwise):
    max_norm: float | None = spec.limited(None)

    def bounded(self, w: Value) -> Value:
        if self.max_norm is None:
            return w
        size = spec.norm(w)
        return w * spec.where((size > self.max_norm) & (self.max_norm > 0), self.max_norm / size, 1)


@spec.optimizer
class RowwiseAdagrad(_Bounded):
    """Adagrad with one sum for each row."""

    weight_decay: float | None = spec.limited(None)
    weight_decay_mode: Decay = Decay.L2

    def update(self, w: Value, g: Value) -> Value:
        if self.weight_decay is not None and self.weight_decay_mode is Decay.L2:
            g = g + self.weight_decay * w
        if self.weight_decay is not None and self.weight_decay_mode is Decay.DECOUPLE:
            w = (1 - self.lr * self.weight_decay) * w
        return self.bounded(w - self.adapted_rate(g) * g)


@spec.optimizer
class GlobalDecayRowwiseAdagrad(_Bounded):
    """Rowwise Adagrad whose decoupled decay also pays for the steps that a row sat out."""

    weight_decay: float = spec.limited(0.0)
    start_iter: int = 0
    lower_bound: float = 0.0
    prev_iter: PerRow = spec.stored_as("int64")

    def is_active(self) -> Value:
        return (spec.step >= self.start_iter) & (self.weight_decay > 0)

    def read_scale(self) -> Value:
        missed = spec.maximum(spec.step - self.prev_iter - 1, 0)
        owed = spec.maximum((1 - self.lr * self.weight_decay) ** missed, self.lower_bound)
        return spec.where(self.is_active() & (self.prev_iter > 0), owed, 1)

    def update(self, w: Value, g: Value) -> Value:
        shrink = (1 - self.lr * self.weight_decay) * self.read_scale()
        self.prev_iter = spec.where(self.is_active(), spec.step, self.prev_iter)
        return self.bounded(shrink * w - self.adapted_rate(g) * g)


@spec.optimizer
class EMARowwiseAdagrad(RowwiseAdagrad):
    """Rowwise Adagrad in which each row's second half follows a moving average of its first."""

    step_ema: int = spec.limited(10, least=1)
    step_start: int = 0
    step_ema_coef: float = 0.6

    def sweep_due(self) -> Value:
        return _is_due(self.step_ema) & (spec.step >= self.step_start)

    def sweep(self, w: Value) -> Value:
        return w + self.step_ema_coef * (spec.first_half(w) - w)


@spec.optimizer
class EnsembleRowwiseAdagrad(RowwiseAdagrad):
    """Rowwise Adagrad with a moving average of the weights, which replaces them now and then."""

    step_ema: int = spec.limited(10000, least=1)
    step_swap: int = spec.limited(10000, least=1)
    step_start: int = 0
    step_ema_coef: float = 0.6
    reset_average: bool = False
    momentum2: PerElement

    def sweep_due(self) -> Value:
        return _is_due(self.step_ema) | _is_due(self.step_swap)

    def sweep(self, w: Value) -> Value:
        averaging = _is_due(self.step_ema)
        kept = spec.where(spec.step > self.step_start, self.step_ema_coef, 0)
        average = spec.where(averaging, kept * self.momentum2 + (1 - kept) * w, self.momentum2)
        self.momentum2 = spec.where(averaging & self.reset_average, 0, average)
        return spec.where(_is_due(self.step_swap), average, w)


class _Counted(_Rowwise):
    """Knows how often each row is updated: by a plain count, or one that fades with a half-life."""

    weight_decay: float = spec.limited(0.0)
    counter_halflife: int = -1
    prev_iter: PerRow = spec.stored_as("int64")
    row_counter: PerRow = spec.stored_as("int64")
    faded_counter: PerRow

    def count(self) -> Value:
        return spec.where(self.counter_halflife < 0, self.row_counter, self.faded_counter)

    def count_update(self) -> Value:
        """Returns the number of steps since the last one."""
        elapsed, halflife = _steps_since(self.prev_iter), self.counter_halflife
        kept = spec.where(halflife > 0, 0.5 ** (elapsed / halflife), 0)
        self.faded_counter = 1 + kept * self.faded_counter
        self.row_counter += 1
        self.prev_iter = spec.step
        return elapsed


class _TailAdjusted(_Counted):
    """Adjusts a row's rate by how its count compares with the table's largest."""

    learning_rate_mode: RateMode = RateMode.EQUAL
    adjustment_ub: float = 1.0
    tail_id_threshold: float = 0.0
    threshold_is_ratio: bool = False
    max_counter_update_freq: int = spec.limited(1000, least=1)
    largest_counter: PerTable

    def sweep_due(self) -> Value:
        return _is_due(self.max_counter_update_freq)

    def sweep(self, w: Value) -> Value:
        self.largest_counter = spec.largest(self.count())
        return w

    def tail_rate(self, rate: Value, count: Value) -> Value:
        most, power = self.largest_counter + 1, self.adjustment_ub
        adjusted = {
            RateMode.EQUAL: rate,
            RateMode.TAIL_ID_LR_INCREASE: rate * spec.clamp((most / (count + 1)) ** power, 1, 10),
            RateMode.TAIL_ID_LR_DECREASE: rate * spec.clamp(((count + 1) / most) ** power, 0.1, 1),
            RateMode.COUNTER_SGD: self.lr / (spec.sqrt(power * count) + self.eps),
        }[self.learning_rate_mode]
        tail = self.tail_id_threshold
        is_above = count > (spec.floor(tail * most) if self.threshold_is_ratio else tail)
        return spec.where(is_above, adjusted, rate)


@spec.optimizer
class CounterRowwiseAdagrad(_TailAdjusted):
    """Rowwise Adagrad whose rate and decay depend on how often a row is seen."""

    weight_decay_mode: CounterDecay = CounterDecay.L2
    adjustment_iter: int = -1

    def update(self, w: Value, g: Value) -> Value:
        mode, halflife, decay = self.weight_decay_mode, self.counter_halflife, self.weight_decay
        elapsed, count = self.count_update(), self.count()
        plain = self.adapted_rate(g + decay * w if mode is CounterDecay.L2 else g)
        rate = self.tail_rate(plain, count)
        shrink: Operand = 1
        if mode is CounterDecay.ADAGRADW:
            capped = spec.minimum(self.lr * count, self.adjustment_ub)
            rate = spec.where(halflife == -1, plain * spec.sqrt(count), rate)
            rate = spec.where(halflife == -2, capped / (spec.sqrt(self.momentum1) + self.eps), rate)
            missed = spec.minimum(elapsed, spec.step - self.adjustment_iter) - 1
            owed = (1 - self.lr * decay) ** missed
            rate, shrink = rate * owed, (1 - self.lr * decay) * owed
        elif mode is not CounterDecay.NONE:
            rarity = spec.where(halflife < 0, 1, halflife / count)
            shrink = 1 - rarity * decay * (plain if mode is CounterDecay.L2 else self.lr)
        started = spec.step > self.adjustment_iter
        return spec.where(started, shrink, 1) * w - spec.where(started, rate, plain) * g


@spec.optimizer
class CowClipRowwiseAdagrad(_Counted):
    """Rowwise Adagrad that bounds a row's gradient by its count times the norm of its weights."""

    weight_decay_mode: Decay = Decay.L2
    weight_norm_coefficient: float = 1.0
    lower_bound: float = 1e-5

    def update(self, w: Value, g: Value) -> Value:
        self.count_update()
        if self.weight_decay_mode is Decay.L2:
            g = g + self.weight_decay * w
        size, slope = spec.norm(w), spec.norm(g)
        bound = self.count() * spec.maximum(self.weight_norm_coefficient * size, self.lower_bound)
        if self.weight_decay_mode is Decay.DECOUPLE:
            w = (1 - self.lr * self.weight_decay) * w
        return w - self.adapted_rate(g) * spec.where(slope > bound, bound / slope, 1) * g


@spec.optimizer
class RowwiseRMSprop(Clipped):
    """Rowwise RMSprop with adaptive regularisation: a row shrinks by how long it sat out."""

    lr: float = 0.01
    eps: float = 1e-8
    ema_beta: float = spec.limited(0.99, below=1)
    ar_alpha: float = 0.0
    min_shrinkage: float = 0.1
    momentum1: PerRow
    prev_iter: PerRow = spec.stored_as("int64")

    def update(self, w: Value, g: Value) -> Value:
        self.momentum1 = self.ema_beta * self.momentum1 + (1 - self.ema_beta) * spec.mean(g * g)
        decay = spec.clamp(self.lr * self.ar_alpha * _steps_since(self.prev_iter), 0, 1)
        self.prev_iter = spec.step
        rate = self.lr / (spec.sqrt(self.momentum1) + self.eps)
        return spec.maximum(1 - decay, self.min_shrinkage) * w - rate * g


@spec.optimizer
class Adam(Clipped):
    """Adam with decoupled weight decay."""

    lr: float = 0.01
    eps: float = 1e-8
    beta1: float = spec.limited(0.9, below=1)
    beta2: float = spec.limited(0.999, below=1)
    weight_decay: float = spec.limited(0.0)
    momentum1: PerElement
    momentum2: PerElement

    def square(self, g: Value) -> Value:
        return g * g

    def correction(self, beta: float) -> Value:
        return 1 - beta**spec.step

    def direction(self, w: Value, g: Value) -> Value:
        self.momentum1 = self.beta1 * self.momentum1 + (1 - self.beta1) * g
        self.momentum2 = self.beta2 * self.momentum2 + (1 - self.beta2) * self.square(g)
        mean = self.momentum1 / self.correction(self.beta1)
        variance = self.momentum2 / self.correction(self.beta2)
        return mean / (spec.sqrt(variance) + self.eps) + self.weight_decay * w

    def update(self, w: Value, g: Value) -> Value:
        return w - self.lr * self.direction(w, g)


@spec.optimizer
class RowwiseBiasAdam(Adam):
    """Adam whose bias correction counts each row's own updates."""

    row_counter: PerRow = spec.stored_as("int64")

    def correction(self, beta: float) -> Value:
        # 1 - beta**count. Rows work in fp32, where that form loses five digits at first.
        exponent = self.row_counter * spec.log(beta)
        series = -exponent * (1 + exponent * (1 / 2 + exponent * (1 / 6 + exponent / 24)))
        return spec.where(exponent > -0.1, series, 1 - spec.exp(exponent))

    def update(self, w: Value, g: Value) -> Value:
        self.row_counter += 1
        return super().update(w, g)


@spec.optimizer
class PartialRowwiseAdam(Adam):
    """Adam with one second moment for each row."""

    momentum2: PerRow

    def square(self, g: Value) -> Value:
        return spec.mean(g * g)


@spec.optimizer
class LAMB(Adam):
    """Adam's direction, scaled to the norm of the weights."""

    def update(self, w: Value, g: Value) -> Value:
        direction = self.direction(w, g)
        size, length = spec.norm(w, whole=True), spec.norm(direction, whole=True)
        trust = spec.where((size > 0) & (length > 0), size / length, 1)
        return w - self.lr * trust * direction


@spec.optimizer
class PartialRowwiseLAMB(PartialRowwiseAdam, LAMB):
    """LAMB with one second moment for each row."""


@spec.optimizer
class Lion(Clipped):
    """Moves each weight by `lr`, against the sign of a blend of its momentum and gradient."""

    lr: float = 1e-4
    beta1: float = spec.limited(0.9, below=1)
    beta2: float = spec.limited(0.99, below=1)
    weight_decay: float = spec.limited(0.0)
    momentum1: PerElement

    def update(self, w: Value, g: Value) -> Value:
        direction = spec.sign(self.beta1 * self.momentum1 + (1 - self.beta1) * g)
        self.momentum1 = self.beta2 * self.momentum1 + (1 - self.beta2) * g
        return w - self.lr * (direction + self.weight_decay * w)


@spec.optimizer
class RMSprop(Clipped):
    """Each weight's rate falls with a moving average of its squared gradients."""

    lr: float = 0.01
    alpha: float = spec.limited(0.99)
    eps: float = 1e-8
    weight_decay: float = spec.limited(0.0)
    momentum: float | None = spec.limited(None)
    centered: bool = False
    momentum1: PerElement = spec.state(only_with="momentum")
    momentum2: PerElement
    average: PerElement = spec.state(only_with="centered")

    def update(self, w: Value, g: Value) -> Value:
        g = g + self.weight_decay * w
        variance = self.momentum2 = self.alpha * self.momentum2 + (1 - self.alpha) * (g * g)
        if self.centered:
            self.average = self.alpha * self.average + (1 - self.alpha) * g
            variance = spec.maximum(variance - self.average**2, 0)  # rounding can go below
        direction = g / (spec.sqrt(variance) + self.eps)
        if self.momentum is not None:
            direction = self.momentum1 = self.momentum * self.momentum1 + direction
        return w - self.lr * direction


class _Moments(Clipped):
    """Adam's two averages, with either kind of weight decay."""

    lr: float = 1e-3
    eps: float = 1e-8
    beta1: float = spec.limited(0.9, below=1)
    beta2: float = spec.limited(0.999, below=1)
    weight_decay: float = spec.limited(0.0)
    decoupled_weight_decay: bool = False
    momentum1: PerElement
    momentum2: PerElement

    def decay_and_average(self, w: Value, g: Value) -> tuple[Value, Value]:
        if self.decoupled_weight_decay:
            w = (1 - self.lr * self.weight_decay) * w
        else:
            g = g + self.weight_decay * w
        self.momentum1 = self.beta1 * self.momentum1 + (1 - self.beta1) * g
        self.momentum2 = self.beta2 * self.momentum2 + (1 - self.beta2) * (g * g)
        return w, g


@spec.optimizer
class NAdam(_Moments):
    """Adam with Nesterov momentum, which warms up from half of `beta1`."""

    lr: float = 2e-3
    momentum_decay: float = spec.limited(4e-3)

    def momentum_at(self, step: Value) -> Value:
        return self.beta1 * (1 - 0.5 * 0.96 ** (step * self.momentum_decay))

    def momentum_product(self) -> Value:
        """Of every step so far. It needs no state, so a table's idle rows cannot fall behind.

        In the series of log(1 - fading**step / 2), each term has a geometric sum over the steps.
        """
        fading = 0.96**self.momentum_decay
        faded = fading**spec.step
        logarithm, first, last = spec.step * spec.log(self.beta1), fading, faded
        for order in range(1, 17):
            over_steps = spec.where(first == 1, spec.step, first * (1 - last) / (1 - first))
            logarithm = logarithm - 0.5**order / order * over_steps
            first, last = first * fading, last * faded
        return spec.exp(logarithm)

    def update(self, w: Value, g: Value) -> Value:
        w, g = self.decay_and_average(w, g)
        now, coming = self.momentum_at(spec.step), self.momentum_at(spec.step + 1)
        product = self.momentum_product()
        mean = (1 - now) / (1 - product) * g + coming / (1 - product * coming) * self.momentum1
        variance = self.momentum2 / (1 - self.beta2**spec.step)
        return w - self.lr * mean / (spec.sqrt(variance) + self.eps)


@spec.optimizer
class RAdam(_Moments):
    """Adam whose rate is rectified for the variance's uncertainty. It begins as plain momentum."""

    def update(self, w: Value, g: Value) -> Value:
        w, g = self.decay_and_average(w, g)
        kept = self.beta2**spec.step
        longest = 2 / (1 - self.beta2) - 1
        length = longest - 2 * spec.step * kept / (1 - kept)
        ratio = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        adapted = spec.sqrt(ratio * (1 - kept)) / (spec.sqrt(self.momentum2) + self.eps)
        rate = self.lr / (1 - self.beta1**spec.step)
        return w - rate * self.momentum1 * spec.where(length > 5, adapted, 1)


BUILT_IN = spec.specs_in(globals())
