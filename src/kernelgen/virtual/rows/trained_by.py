"""Tells whether an optimizer may go on from the states that another has left in the rows.

Layouts do not tell: `momentum1` is a velocity to MomentumSGD, and a sum of squares to Adagrad.
"""

import inspect

from torch import Tensor

from kernelgen.genscript.optimizers import BUILT_IN
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.genscript.rules.ranges import states_of_squares
from kernelgen.stores.manifest import Manifest, TrainedBy
from kernelgen.stores.records import state_column


def describe(rule: Optimizer) -> TrainedBy:
    """A state has the meaning of the class that declares it, so Adam and LAMB share theirs."""
    declarers = {
        name: each.__name__
        for each in reversed(rule.rule.__mro__)
        for name in inspect.get_annotations(each)
    }
    states = {state.name: declarers[state.name] for state in rule.states}
    return TrainedBy(optimizer=rule.name, states=states)


def is_known(manifest: Manifest) -> bool:
    """Formats 1 and 2 name no optimizer, and one that never stepped has left nothing."""
    return bool(manifest.trained_by and manifest.progress and manifest.progress["step"])


def check(rule: Optimizer, manifest: Manifest, sample: Tensor, subject: str) -> None:
    """`sample` has some records, which must tell if the manifest does not. The layouts agree."""
    if is_known(manifest):
        assert manifest.trained_by is not None
        name, states = manifest.trained_by["optimizer"], manifest.trained_by["states"]
        if name == rule.name or states == describe(rule)["states"]:
            return
    else:
        name, columns = "another optimizer", manifest.layout.split(sample)
        is_built_in = any(each.rule is rule.rule for each in BUILT_IN)
        squares = states_of_squares(rule) if is_built_in else ()
        if not any((columns[state_column(each)] < 0).any() for each in squares):
            return
    raise ValueError(
        f"{subject} hold the states of {name}, which mean something else to {rule.name}. To "
        "change the optimizer, write the rows' weights to a new table"
    )
