from kernelgen import spec


@spec.optimizer
class Signum:
    """Steps against the sign of the momentum."""

    lr: float = 0.01
    beta: float = spec.limited(0.9, below=1)
    momentum: spec.PerElement

    def update(self, w: spec.Value, g: spec.Value) -> spec.Value:
        self.momentum = self.beta * self.momentum + (1 - self.beta) * g
        return w - self.lr * spec.sign(self.momentum)
