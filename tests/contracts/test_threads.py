"""Threads that share a subject get their own results and their own errors."""

import sys
import threading
from concurrent.futures import Future
from functools import partial

import pytest
import torch

from tests.contracts.comparing import assert_same_bits, assert_same_state, snapshot
from tests.contracts.subjects import SUBJECTS, Fused, subjects
from tests.processes import ROOT, run_python

THREADS, CALLS = 4, 25


def at_once(jobs):
    """Their results. The threads are daemons, so a deadlock fails one test and not the run."""
    barrier, futures = threading.Barrier(len(jobs)), [Future() for _ in jobs]

    def run(job, future):
        barrier.wait()
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for pair in zip(jobs, futures, strict=True):
            threading.Thread(target=run, args=pair, daemon=True).start()
        for future in futures:
            future.exception(timeout=300)  # a first use may have to compile
    finally:
        sys.setswitchinterval(interval)
    return [future.result() for future in futures]


def serving(subject, thread):
    results = []
    for call in range(CALLS):
        results.append(subject.serve(thread * CALLS + call))
        subject.check()
    return results


@torch.no_grad()
def failing(subject):
    """On a GPU the error arrives later, so it may come from `check`."""
    for call in range(CALLS):
        with pytest.raises(subject.fault.error, match=subject.fault.message):
            subject.results(subject.fault.made_in(subject.inputs(call)))
            subject.check()


def assert_errors_stay_with_their_thread(good, bad):
    jobs = [partial(serving, good, thread) for thread in range(2)]
    expected = [job() for job in jobs]
    found = at_once([*jobs, partial(failing, bad), partial(failing, bad)])
    assert_same_bits(found[:2], expected)


@subjects()
def test_each_thread_gets_its_own_results(kind, hardware):
    subject = kind(hardware).train(range(2))
    jobs = [partial(serving, subject, thread) for thread in range(THREADS)]
    expected = [job() for job in jobs]
    assert_same_bits(at_once(jobs), expected)


@subjects(lambda kind: kind.fault)
def test_each_thread_gets_its_own_errors(kind, hardware):
    subject = kind(hardware)
    assert_errors_stay_with_their_thread(subject, subject)


def test_like_exported_programs_keep_their_errors_apart(hardware):
    class Exported(Fused):
        def check(self):
            """A program has no such method, but a call raises whatever has arrived."""
            torch.get_device_module(self.device).synchronize()
            self.serve(0)

    pair = Exported(hardware), Exported(hardware)
    for subject in pair:
        example = tuple(subject.inputs(0).values())
        # In torch 2.11, two threads cannot check a program's guards at once.
        subject.module = torch.export.export(subject.module, example).module(check_guards=False)
    assert_errors_stay_with_their_thread(*pair)


@subjects(lambda kind: kind.trains)
def test_no_thread_loses_a_batch(kind, hardware):
    """Each thread has rows of its own, so the order of the threads cannot matter."""

    def accumulate(subject, thread):
        for call in range(5):
            inputs = subject.inputs(call)
            inputs["indices"] = inputs["indices"] // THREADS * THREADS + thread
            subject.loss(inputs).backward()

    shared, alone = kind(hardware), kind(hardware)
    at_once([partial(accumulate, shared, thread) for thread in range(THREADS)])
    for thread in range(THREADS):
        accumulate(alone, thread)
    for table in (*shared.module.parameters(), *alone.module.parameters()):
        if table.grad is not None and table.grad.is_sparse:
            table.grad = table.grad.coalesce()  # or a GPU adds a row's terms in any order
    shared.step()
    alone.step()
    assert_same_state(shared.state(), alone.state())


@subjects(lambda kind: kind.is_fused or kind.updates_in_backward)
def test_a_lookup_never_sees_half_a_step(kind, hardware):
    subject, twin, done = kind(hardware), kind(hardware), threading.Event()
    whole_steps = [snapshot(twin.train(seeds).serve(0)) for seeds in [[], *[[0]] * CALLS]]

    def training():
        try:
            subject.train([0] * CALLS)
        finally:
            done.set()

    def watching():
        seen = [snapshot(subject.serve(0))]
        while not done.is_set():
            seen.append(snapshot(subject.serve(0)))
        return seen

    _, seen = at_once([training, watching])
    assert all(each in whole_steps for each in seen)
    assert_same_state(subject.state(), twin.state())


def use_everything_first_from_many_threads(device):
    def use(kind):
        return kind(device).train([0]).state()

    for kind in SUBJECTS:
        states = at_once([partial(use, kind)] * 16)
        for state in states:
            assert_same_state(state, use(kind))


def test_the_first_use_of_a_variant_can_come_from_many_threads(hardware):
    """Only a new process has loaded nothing yet."""
    program = (
        "from tests.contracts.test_threads import *\n"
        f"use_everything_first_from_many_threads(torch.device('{hardware}'))"
    )
    run_python("-c", program, PYTHONPATH=f"{ROOT / 'src'}:{ROOT}")


def test_a_thread_can_make_its_first_gpu_call_after_the_main_thread_has_returned():
    script = """
import threading, torch
from kernelgen.runtime import faults

def work():
    threading.main_thread().join()
    print(faults.FaultMonitor(faults.FaultCodes).record(torch.device("cuda", 0)) is not None)

faults.FaultRecord = torch.cuda.current_stream = lambda *_: torch.Stream("cpu")  # it needs no GPU
threading.Thread(target=work).start()
"""
    assert run_python("-c", script).endswith("True\n")
