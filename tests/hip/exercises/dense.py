from tests.dense import rig
from tests.embedding.test_optimizers import OPTIONS


def exercise(device):
    # Totals over several tasks; then a row's state, which all its lanes read before one writes it.
    for name in ("LAMB", "RowwiseBiasAdam"):
        rig.check_rule(name, device, [(37,), (17, 132), (3, 2, 5)], steps=1, **OPTIONS[name])
