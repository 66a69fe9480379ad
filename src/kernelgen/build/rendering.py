"""Renders many variants, with a process for each backend where that is quicker."""

import multiprocessing
import os
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor

from kernelgen.genscript.backends import Backend
from kernelgen.genscript.output import Files
from kernelgen.genscript.render import render_header, render_variant
from kernelgen.genscript.variant import Variant

_WORTH_PROCESSES = 200  # variants. Each process compiles the templates again.

# A worker inherits these, since a user's spec need not pickle.
_jobs: list[tuple[Backend, Sequence[Variant]]] = []


def render_variants(variants: Sequence[Variant], backend: Backend, files: Files) -> Files:
    """Their sources, bindings and headers, added to `files`."""
    for variant in variants:
        render_variant(variant, backend, files)
        files |= render_header(variant, backend)
    return files


def render_backends(wanted: Mapping[Backend, Sequence[Variant]]) -> dict[Backend, Files]:
    workers = min(len(wanted), len(os.sched_getaffinity(0)))
    is_small = sum(map(len, wanted.values())) < _WORTH_PROCESSES
    if workers < 2 or is_small or sys.modules.get("torch"):  # its threads make a fork unsafe
        return {backend: render_variants(each, backend, {}) for backend, each in wanted.items()}
    forking = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, forking, _jobs.extend, (wanted.items(),)) as pool:
        return dict(zip(wanted, pool.map(_render_job, range(len(wanted))), strict=True))


def _render_job(number: int) -> Files:
    backend, variants = _jobs[number]
    return render_variants(variants, backend, {})
