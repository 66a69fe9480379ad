"""What a program keeps when it ends, or lets go of a module, without `close()`."""

import fcntl
import gc
import os
import subprocess
import sys

import pytest

from kernelgen import BackendType, EmbeddingBags, StoreError
from tests.processes import ROOT, run_python
from tests.virtual.rig import assert_same, contents, expected_after, train, trained

SSD = BackendType.SSD
START = f"""
import atexit, multiprocessing, os, sys, threading
sys.path[:0] = {[str(ROOT / "src"), str(ROOT)]}
from kernelgen import VirtualTable
from tests.virtual.rig import train, trained

def start():
    global bags, optimizer
    table = VirtualTable(8, "t", backend="dram_ssd", path=sys.argv[1], cache_rows=24)
    bags, optimizer = trained([table], range(2))
    bags.commit()
    train(bags, optimizer, range(2, 5))

def drop():
    global bags, optimizer
    del bags, optimizer

def load_earlier():
    start()
    saved = bags.state_dict(), optimizer.state_dict()
    train(bags, optimizer, range(5, 7))
    bags.commit()
    bags.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])

def train_late():
    threading.main_thread().join()
    train(bags, optimizer, range(5, 8))
"""
ENDINGS = {
    "last line": ("start()", 5),
    "ctrl-c": ("start(); raise KeyboardInterrupt", 5),
    "error": ("start(); 1 / 0", 2),
    "dropped and reopened": ("start(); t = bags.tables; drop(); trained(t)", 2),
    "dropped but for its rows": ("start(); rows = bags.virtual_table(0); drop()", 5),
    "dropped before an error": ("start(); drop(); 1 / 0", 2),
    "only loaded": ("load_earlier()", 7),
    "only loaded, and dropped": ("load_earlier(); drop()", 7),
    "only restored": (
        "start(); bags.snapshot(p := sys.argv[1] + '.zip'); train(bags, optimizer, [5]); "
        "bags.commit(); bags.restore(p)",
        6,
    ),
    "loaded and trained": ("load_earlier(); train(bags, optimizer, [5])", 6),
    "later thread": ("start(); threading.Thread(target=train_late).start()", 8),
    "own hook": ("start(); atexit.register(train, bags, optimizer, range(5, 8))", 8),
    "child": ("multiprocessing.get_context('fork').Process(target=start).start()", 5),
    "child with an error": (
        "multiprocessing.get_context('fork').Process(target=lambda: start() + 1).start()",
        2,
    ),
    "fork that exits": ("start(); os.fork() or sys.exit(); print(os.wait()[1]); os._exit(0)", 2),
}


def assert_holds(step, table):
    bags, optimizer = trained([table])
    assert optimizer.step_count == step
    assert_same(contents(bags), expected_after(range(step)))
    bags.close()


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_end_of_a_program(places, ending):
    table, (program, step) = places.table(SSD), ENDINGS[ending]
    command = [sys.executable, "-uc", START + program, table.path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ("did not commit" in result.stderr) == ending.endswith("error"), result.stderr
    assert result.stdout == ("0\n" if "os.wait" in program else "")
    assert_holds(step, table)


def test_a_program_whose_main_function_returns_keeps_its_steps(places):
    tables = [places.table(BackendType.PS, name="a"), places.table(SSD, name="b")]
    program = f"""
def main():
    a = VirtualTable(8, "a", backend="ps", url={tables[0].url!r}, keep_commits=1)
    bags, optimizer = trained([a, VirtualTable(8, "b", backend="ssd", path=sys.argv[1])], range(2))
    bags.commit()
    train(bags, optimizer, range(2, 5))

main()
"""
    run_python("-c", START + program, tables[1].path)
    with EmbeddingBags(tables) as bags:
        assert [each.step for each in bags.commits()] == [5]
        assert_same(contents(bags), expected_after(range(5), "ab"))


def test_with_commits_whole_steps_even_after_an_error(places, tier):
    bags, optimizer = trained([places.table(tier)])
    with pytest.raises(ZeroDivisionError), bags as entered:
        train(entered, optimizer, range(5))
        raise ZeroDivisionError
    assert_holds(5, places.table(tier))


def test_a_module_that_is_collected_on_its_stores_thread_lets_the_store_go(places):
    bags, optimizer = trained([places.table(SSD)], range(5))
    bags.commit()
    train(bags, optimizer, range(5, 8))
    bags.cycle, background = [bags], bags.virtual_table(0).background
    del bags, optimizer
    background.call(gc.collect)
    del background
    assert_holds(5, places.table(SSD))


def test_a_forked_child_does_not_keep_the_lock_of_a_parent_that_died(places):
    table = places.table(SSD)
    # The child lives until its input ends.
    program = "start(); os.fork() and os._exit(0); print(flush=True); sys.stdin.read(); os._exit(0)"
    command = [sys.executable, "-c", START + program, table.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"\n" and parent.wait() == 0
        assert_holds(2, table)


@pytest.mark.parametrize("name", [".", "lock"], ids=["by an older version", "on another host"])
def test_either_lock_keeps_a_writer_out(places, name):
    table = places.table(SSD)
    trained([table], range(2))[0].close()
    handle = os.open(table.path / name, os.O_RDONLY)
    fcntl.flock(handle, fcntl.LOCK_EX)
    with pytest.raises(StoreError, match="in use"):
        EmbeddingBags([table])
    os.close(handle)
    assert_holds(2, table)
