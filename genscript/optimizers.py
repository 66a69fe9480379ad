"""The built-in optimizers. `w` is a row's weights, and `g` the sum of its gradients."""

from kernelgen.genscript import spec
from kernelgen.genscript.spec import PerElement, PerRow, Value


@spec.optimizer
class SGD:
    """Plain gradient descent."""

    lr: float = 0.01

    def update(self, w: Value, g: Value) -> Value:
        return w - self.lr * g


@spec.optimizer
class Adagrad:
    """Each weight's rate falls with the sum of its squared gradients."""

    lr: float = 0.01
    eps: float = 1e-8
    momentum1: PerElement

    def update(self, w: Value, g: Value) -> Value:
        self.momentum1 += g * g
        return w - self.lr * g / (spec.sqrt(self.momentum1) + self.eps)


@spec.optimizer
class RowwiseAdagrad:
    """Adagrad with one sum for each row."""

    lr: float = 0.01
    eps: float = 1e-8
    momentum1: PerRow

    def update(self, w: Value, g: Value) -> Value:
        self.momentum1 += spec.mean(g * g)
        rate = self.lr / (spec.sqrt(self.momentum1) + self.eps)
        return w - rate * g


@spec.optimizer
class Adam:
    """Adam with decoupled weight decay."""

    lr: float = 0.01
    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.0
    momentum1: PerElement
    momentum2: PerElement

    def update(self, w: Value, g: Value) -> Value:
        self.momentum1 = self.beta1 * self.momentum1 + (1 - self.beta1) * g
        self.momentum2 = self.beta2 * self.momentum2 + (1 - self.beta2) * g * g
        mean = self.momentum1 / (1 - self.beta1**spec.step)
        variance = self.momentum2 / (1 - self.beta2**spec.step)
        return w - self.lr * (mean / (spec.sqrt(variance) + self.eps) + self.weight_decay * w)


BUILT_IN = spec.specs_in(globals())
