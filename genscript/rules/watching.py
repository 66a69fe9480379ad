"""Runs a spec's Python code: notes what it calls its values, and reports mistakes at its line."""

import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import TypeVar

from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.expressions import USE_SPEC, Value

T = TypeVar("T")

# The modules whose frames are not the user's.
_LANGUAGE = tuple(f"kernelgen.genscript.{name}" for name in ("rules.", "spec", "dtypes"))
_LIBRARIES = ("torch.", "numpy.")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The user's own words, for readable output."""

    variables: dict[Value, str] = field(default_factory=dict)
    results: dict[Value, str] = field(default_factory=dict)  # what helpers returned, by their names


def watch(run: Callable[[], T], code: CodeType, subject: str, vocabulary: Vocabulary) -> T:
    """What `run` returns. It calls the user's `code`, which errors call `subject`."""
    if sys.getprofile() is not None:
        # Names are collected by a profile hook. That would displace this thread's profiler, and one
        # written in C, as cProfile is, cannot be put back.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: watch(run, code, subject, vocabulary)).result()

    def collect_names(frame: FrameType, event: str, returned: object) -> None:
        if event == "return" and _is_users(frame):
            for name, value in frame.f_locals.items():
                if isinstance(value, Value):
                    vocabulary.variables.setdefault(value, name)
            if isinstance(returned, Value) and frame.f_code.co_name.isidentifier():
                vocabulary.results.setdefault(returned, _name_of_result(frame))

    sys.setprofile(collect_names)
    try:
        return run()
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if _is_users(frame)]
        problem = str(error)
        if isinstance(error, AttributeError) and isinstance(error.obj, Value):
            problem = f"a traced value has no {error.name!r}. {USE_SPEC}"
        if lines:
            raise SpecError(f"{lines[-1]}: in {subject}: {problem}") from None
        raise mistake_in(code, subject, problem) from None
    finally:
        sys.setprofile(None)


def mistake_in(code: CodeType, subject: str, problem: object) -> SpecError:
    """For a mistake of a whole function, which no one line of it makes."""
    return SpecError(f"{code.co_filename}:{code.co_firstlineno}: in {subject}: {problem}")


def _name_of_result(frame: FrameType) -> str:
    """`self.correction(self.beta1)` gives `beta1_correction`."""
    code = frame.f_code
    arguments = (frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount])
    settings = [str(a.payload) for a in arguments if isinstance(a, Value) and a.op == "setting"]
    return "_".join([*settings[:1], code.co_name.lstrip("_")])


def _is_users(frame: FrameType) -> bool:
    return not str(frame.f_globals.get("__name__")).startswith(_LANGUAGE + _LIBRARIES)
