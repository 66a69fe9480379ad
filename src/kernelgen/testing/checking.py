"""Runs an operator's calls on each backend, and reports."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from kernelgen.genscript import spec
from kernelgen.genscript.backends import BACKENDS, Backend
from kernelgen.genscript.dtypes import FLOATS, DType
from kernelgen.genscript.errors import BuildError, TemplateError, UnsupportedToolchain
from kernelgen.genscript.variant import Variant
from kernelgen.testing.comparing import BrokenReference
from kernelgen.testing.functions import hand_written_subject, plain_subject, row_subject
from kernelgen.testing.guarding import Guard
from kernelgen.testing.optimizers import optimizer_subject
from kernelgen.testing.platforms import (
    Platform,
    compile_each_template,
    noting_variants,
    platforms_of,
)
from kernelgen.testing.report import CheckFailed, Mistake, Outcome, Report, Status
from kernelgen.testing.subjects import Case, Options, Subject


def check(
    operator: Callable[..., Any],
    reference: Callable[..., Any],
    *,
    inputs: Mapping[str, Any] | None = None,
    cases: Iterable[Case] = (),
    backends: str | Iterable[str] | None = None,
    dtypes: str | torch.dtype | Iterable[str | torch.dtype] = ("fp32", "fp16", "bf16"),
    tolerance: float = 1e-5,
    seed: int = 0,
) -> Report:
    """Compare an operator's values and gradients with a reference's, on every backend.

    Raises `CheckFailed` if they differ, or if nothing could be run. It changes which backend serves
    CPU tensors while it runs, so no other thread may use torch meanwhile.

    Args:
        operator: a row operator, a hand-written one, an optimizer or its spec, or with `cases` any
            function that calls those.
        reference: the same mathematics in plain torch. It is given float64 tensors.
        inputs: by parameter, a value in place of the drawn one, or a function of any drawn ones.
        cases: whole calls, as tuples or dicts of arguments, in place of those that are drawn.
        backends: only these. One that is named and cannot be checked here is a failure.
        dtypes: the floating-point types to draw.
        tolerance: the error allowed beyond rounding, as a share of a row's largest result.
        seed: of what is drawn.
    """
    if not callable(reference):
        raise TypeError(f"the reference must be a function, got {type(reference).__name__}")
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be from 0 to below 1, got {tolerance}")
    options = Options(reference, inputs or {}, list(cases), _types(dtypes), tolerance)
    if options.inputs and options.cases:
        raise TypeError("cases give every argument, so they take no inputs")
    named = None if backends is None else _backends(backends)
    with _seeded(seed):
        subject = _subject_of(operator, options)
        if not subject.trials:
            raise ValueError(
                f"no call of {subject.name} could be drawn. Pass cases, or more dtypes"
            )
        outcomes = {
            each.name: _check_on(each, subject, seed) for each in named or BACKENDS.values()
        }
    report = Report(subject.name, outcomes, list(dict.fromkeys(subject.not_checked)))
    statuses = {each.status for each in outcomes.values()}
    if Status.FAILED in statuses or Status.PASSED not in statuses or (named and len(statuses) > 1):
        raise CheckFailed(report)
    if not options.cases and 2 * len(subject.all_nan) > len(subject.trials):
        raise ValueError(
            f"{subject.name} and its reference give only NaN for {min(subject.all_nan)} and most "
            "other calls, so little was compared. Tensors are drawn from a normal distribution: "
            'bring them into range, as in inputs={"x": lambda x: x.abs()}'
        )
    for backend in subject.backends if not named else ():
        if (outcome := outcomes[backend.name]).status is Status.NOT_CHECKED:
            message = f"{subject.name} was not checked on {backend.name}: {outcome.details[-1]}"
            warnings.warn(message, stacklevel=2)
    return report


def _listed(names: Any) -> list[Any]:
    if isinstance(names, str):
        return names.replace(",", " ").split()
    return list(names) if isinstance(names, Iterable) else [names]


def _types(names: object) -> list[DType]:
    types = list(dict.fromkeys(map(DType.parse, _listed(names))))
    if not types or not set(types) <= set(FLOATS):
        raise ValueError(f"dtypes must be some of fp32, fp16 and bf16, got {names!r}")
    return types


def _backends(names: object) -> list[Backend]:
    folded = [str(each).strip().lower() for each in _listed(names)]
    if not folded or not set(folded) <= BACKENDS.keys():
        raise ValueError(f"backends must be some of {', '.join(BACKENDS)}, got {names!r}")
    return [BACKENDS[name] for name in dict.fromkeys(folded)]


def _seeded(seed: int) -> AbstractContextManager[object]:
    """The caller's random numbers and modes neither matter nor change."""
    stack = ExitStack()
    stack.enter_context(torch.random.fork_rng(devices=[]))
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    torch.default_generator.manual_seed(seed)
    return stack


def _subject_of(operator: Any, options: Options) -> Subject:
    if isinstance(operator, type):
        return optimizer_subject(
            getattr(operator, "declared", None) or spec.parsed(operator), options
        )
    if not callable(operator):
        raise TypeError(f"check takes an operator or an optimizer's class, got {operator!r}")
    if declared := getattr(operator, "__hand_written__", None):
        return hand_written_subject(operator, declared, options)
    if row_spec := getattr(operator, "__row_spec__", None):
        return row_subject(operator, row_spec, options)
    return plain_subject(operator, options)


def _check_on(backend: Backend, subject: Subject, seed: int) -> Outcome:
    if backend not in subject.backends:
        return Outcome(details=["it has no kernels for this backend"])
    outcome, platforms = Outcome(), platforms_of(backend)
    try:
        with noting_variants(backend) as variants:
            for platform in platforms:
                torch.default_generator.manual_seed(seed)
                if failures := _failures_on(platform, subject, outcome):
                    head = f"in {len(failures)} of {len(subject.trials)} calls, "
                    head += f"{platform.how}{platform.manner}. The first:"
                    return Outcome(Status.FAILED, [head, failures[0]])
        if not variants:
            return Outcome(details=["it called no kernel"])
        hows = list(dict.fromkeys(each.how for each in platforms))
        if platforms[0].leaves_open:
            subject.not_checked.append(platforms[0].leaves_open)
        hows += _compiled(backend, subject, list(variants), platforms[0].is_simulated)
    except UnsupportedToolchain as error:
        return Outcome(details=[str(error)])
    except (BuildError, TemplateError) as error:
        return Outcome(Status.FAILED, [str(error).strip()])
    compared = f"{outcome.calls} calls" + f" and {outcome.gradients} gradients" * bool(
        outcome.gradients
    )
    outcome.status, outcome.details = Status.PASSED, [f"{compared}; {', '.join(hows)}"]
    return outcome


def _failures_on(platform: Platform, subject: Subject, outcome: Outcome) -> list[str]:
    failures = []
    with platform.enter() as device:
        guard = Guard(device, platform.margin)
        with guard.allocating():
            for trial in subject.trials:
                try:
                    outcome.gradients += trial.run(guard)
                    outcome.calls += 1
                except BrokenReference as broken:
                    cause = broken.__cause__ or broken
                    cause.add_note(f"The reference raised this, for {trial.label}")
                    raise cause from None
                except (UnsupportedToolchain, BuildError, TemplateError):
                    raise
                except Exception as error:
                    kind = "" if isinstance(error, Mistake) else f"{type(error).__name__}: "
                    failures.append(f"{trial.label}\n{kind}{error}")
    return failures


def _compiled(
    backend: Backend, subject: Subject, run: Sequence[Variant], was_simulated: bool
) -> list[str]:
    """Gives the vendor's compiler what no device has run."""
    templates = {each.source_template(backend) for each in run}
    tuned = [each for each in subject.variants if each.source_template(backend) not in templates]
    for variant in tuned:
        subject.not_checked.append(
            f"the results of {variant.source_template(backend)}, which no call here reaches"
        )
    own = [each for each in run if not each.is_built_in] or run
    try:
        targets = dict.fromkeys(compile_each_template([*own] * was_simulated + tuned, backend))
    except UnsupportedToolchain as error:
        subject.not_checked.append(f"that {backend.name}'s own compiler takes it: {error}")
        return []
    return [f"compiled for {' and '.join(targets)}"] if targets else []
