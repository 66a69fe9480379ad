from kernelgen import spec


@spec.optimizer
class RowwiseLion(spec.Clipped):
    """Lion's sign update, with a rate that falls as a row is seen more often."""

    lr: float = 0.01
    beta1: float = spec.limited(0.9, below=1)
    beta2: float = spec.limited(0.99, below=1)
    momentum: spec.PerElement
    updates: spec.PerRow = spec.stored_as("int64")

    def update(self, w: spec.Value, g: spec.Value) -> spec.Value:
        direction = spec.sign(self.beta1 * self.momentum + (1 - self.beta1) * g)
        self.momentum = self.beta2 * self.momentum + (1 - self.beta2) * g
        self.updates += 1
        return w - self.lr / spec.sqrt(self.updates) * direction
