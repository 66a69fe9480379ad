"""A step or a load happens whole or not at all, wherever an exception or a signal arrives."""

import copy
import linecache
import signal
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import count

import pytest
import torch

from tests.contracts.comparing import assert_same_state, differences, snapshot
from tests.contracts.subjects import subjects

# Python drops an exception that is raised while a generator or an object is being finalized.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

VISITS = 2  # to each line. The second finds a loop half done, and later ones find nothing new


class Interruption(BaseException):
    """Like KeyboardInterrupt, it gets past `except Exception`."""


def interrupt(*_):
    raise Interruption


@pytest.fixture(params=["exception", "SIGINT", "SIGTERM"])
def disturb(request):
    """Each signal must reach its handler once, and that handler must be left in place."""
    if request.param == "exception":
        yield interrupt
        return
    number, calls = signal.Signals[request.param], Counter()

    def handler(*_):
        calls["handled"] += 1
        interrupt()

    def send():
        calls["sent"] += 1
        signal.raise_signal(number)

    previous = signal.signal(number, handler)
    yield send
    assert signal.signal(number, previous) is handler
    assert calls["handled"] == calls["sent"]


def can_be_interrupted(frame):
    """A tracer also stops just outside a block's protection, where Python raises nothing."""
    text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return not text.lstrip().startswith(("with ", "try:"))


def run_disturbed(action, point, disturb):
    """Disturbs the action before the package's line number `point`, counting lines as they run.

    Returns that place, or None if the action ends sooner.
    """
    places, points, visits = [], count(), Counter()

    def on_line(frame, event, _):
        if event == "line" and not places and can_be_interrupted(frame):
            place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            visits[place] += 1
            if visits[place] <= VISITS and next(points) == point:
                sys.settrace(None)
                places.append(place)
                disturb()
        return on_line

    def on_call(frame, *_):
        return on_line if "kernelgen" in frame.f_globals.get("__name__", "") else None

    previous = sys.gettrace()
    try:
        sys.settrace(on_call)
        with suppress(Interruption):
            action()
    finally:
        sys.settrace(previous)
    assert torch.is_grad_enabled(), f"autograd was left off after {places}"
    assert places or point > 4, "hardly a line was traced"
    return places[0] if places else None


def points_for(kind, disturb):
    """A cached table runs many lines. Signals are held back in long stretches, so a few will do."""
    return count(step=7 if kind.is_cached and disturb is not interrupt else 1)


def assert_whole(found, before, after, place):
    changed, missing = differences(found, before), differences(found, after)
    assert not (changed and missing), f"after {place}, {changed} changed, and {missing} are wrong"


@pytest.mark.parametrize("looks_between", [False, True], ids=["blind", "looking"])
@subjects(lambda kind: kind.is_fused)
def test_a_step(kind, hardware, disturb, looks_between):
    """Stepping again completes it. A look could repair a step, so not every run looks."""
    subject, twin = kind(hardware).train([0]), kind(hardware).train([0])
    after = snapshot(twin.checkpoint())
    for point in points_for(kind, disturb):
        for each in subject, twin:
            each.loss(each.inputs(point)).backward()
        twin.optimizer.step()
        before, after = after, snapshot(twin.checkpoint())
        place = run_disturbed(subject.optimizer.step, point, disturb)
        if looks_between:
            assert_whole(snapshot(subject.checkpoint()), before, after, place)
        subject.optimizer.step()
        wrong = differences(snapshot(subject.checkpoint()), after)
        assert not wrong, f"stepping again after {place} changed {wrong}"
        if place is None:
            break


@pytest.mark.parametrize("hardware", ["cpu"], indirect=True)  # a GPU's backward has its own thread
@subjects(lambda kind: kind.updates_in_backward)
def test_an_update_in_backward(kind, hardware, disturb):
    """A batch that was not applied must not come back with the next one."""
    subject, twin = kind(hardware).train([0]), kind(hardware).train([0])
    after = snapshot(twin.checkpoint())
    for point in points_for(kind, disturb):
        before, after = after, snapshot(twin.train([point]).checkpoint())
        place = run_disturbed(subject.loss(subject.inputs(point)).backward, point, disturb)
        found = snapshot(subject.checkpoint())
        assert_whole(found, before, after, place)
        if found == before:
            wrong = differences(snapshot(subject.train([point]).checkpoint()), after)
            assert not wrong, f"training again after {place} changed {wrong}"
        if place is None:
            break


def assert_every_load_is_whole(kind, device, disturb, part):
    subject = kind(device).train([0])
    holder = getattr(subject, part)
    other = kind(device, 1).train([1, 2] if part == "module" else [0, 0])
    # An optimizer's checkpoint erases no virtual row, so the two must have the same ones.
    if part == "optimizer":
        subject.fill(1)
        other.fill(0)
    old, new = (copy.deepcopy(each.checkpoint()[part]) for each in (subject, other))
    for point in points_for(kind, disturb):
        place = run_disturbed(partial(holder.load_state_dict, new), point, disturb)
        assert_whole(snapshot(holder.state_dict()), snapshot(old), snapshot(new), place)
        if place is None:
            break
        holder.load_state_dict(old)
    assert_same_state(snapshot(holder.state_dict()), snapshot(new))


@subjects(lambda kind: kind.has_state and not kind.loaded_by_torch)
def test_loading_a_module(kind, hardware, disturb):
    assert_every_load_is_whole(kind, hardware, disturb, "module")


@subjects(lambda kind: kind.is_fused)
def test_loading_an_optimizer(kind, hardware, disturb):
    assert_every_load_is_whole(kind, hardware, disturb, "optimizer")


@pytest.mark.parametrize("disturb", ["SIGINT", "SIGTERM"], indirect=True)
@subjects(lambda kind: kind.is_cached)
def test_a_lookup_that_moves_rows_loses_none(kind, hardware, disturb):
    subject, twin = kind(hardware), kind(hardware)
    for point in points_for(kind, disturb):
        for each in subject, twin:
            each.train([point])
        place = run_disturbed(partial(subject.serve, point + 1), point, disturb)
        wrong = differences(snapshot(subject.serve(point)), snapshot(twin.serve(point)))
        assert not wrong, f"rows were wrong after {place}"
        if place is None:
            break
    assert_same_state(subject.state(), twin.state())
