"""Reopening gives exactly the last commit, whatever happened after it."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from kernelgen import BackendType, EmbeddingBags, HostTable, StoreError, Table, VirtualTable, optim
from tests.processes import ROOT, run_python
from tests.virtual.rig import (
    IDS,
    Server,
    assert_same,
    batch_for,
    contents,
    expected_after,
    files_in,
    train,
    trained,
)

SSD, PS = BackendType.SSD, BackendType.PS
WITH_TESTS = {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT}"}


def assert_reopens_at(step, tables):
    bags, optimizer = trained(tables)
    assert optimizer.step_count == step
    assert_same(contents(bags), expected_after(range(step), [table.name for table in tables]))
    bags.close()


def test_training_resumes_from_the_last_commit_to_the_same_bits(hardware, places, tier):
    tables = [places.table(tier, dtype=torch.float16, seed=3)]
    bags, optimizer = trained(tables, range(20), hardware, "Adam")
    bags.commit()
    train(bags, optimizer, range(100, 130))
    bags.virtual_table(0).erase(IDS[:100])
    bags.close(commit=False)

    bags = EmbeddingBags([places.table(tier, dtype=torch.float16)], device=hardware)
    train(bags, optim.Adam(bags, lr=0.1), range(20, 30))
    bags.close()
    reference = VirtualTable(8, "t", dtype=torch.float16, seed=3)
    expected = contents(trained([reference], range(30), hardware, "Adam")[0])
    assert_same(contents(EmbeddingBags(tables)), expected)


def test_a_commit_keeps_table_wide_state(places):
    def run(table, steps):
        bags = EmbeddingBags([table])
        fields = {"max_counter_update_freq": 4, "learning_rate_mode": "tail_id_lr_decrease"}
        train(bags, optim.CounterRowwiseAdagrad(bags, **fields), steps)
        return bags

    run(places.table(SSD), range(9)).close()
    assert_same(
        contents(run(places.table(SSD), range(9, 15))),
        contents(run(VirtualTable(8, "t"), range(15))),
    )


def test_a_commit_between_backward_and_step_holds_whole_steps(places, tier):
    bags, _ = trained([places.table(tier)], range(5))
    bags(*batch_for(bags, 99)).sum().backward()
    bags.close()
    assert_reopens_at(5, [places.table(tier)])


def test_serving_without_an_optimizer_keeps_its_state(places, tier):
    trained([places.table(tier)], range(10))[0].close()
    bags, reference = (
        EmbeddingBags([places.table(tier)]),
        trained([VirtualTable(8, "t")], range(10)),
    )
    with torch.inference_mode():
        for step in range(10):
            assert_same(bags(*batch_for(bags, step)), reference[0](*batch_for(bags, step)))
    bags.commit()
    bags.close()
    assert_reopens_at(10, [places.table(tier)])


def test_without_a_path_dram_cannot_commit_but_closes():
    bags, _ = trained([VirtualTable(8, "t")], range(2))
    with pytest.raises(RuntimeError, match=r"'t'.*path"):
        bags.commit()
    bags.close()
    bags.close()
    with pytest.raises(RuntimeError, match="closed"):
        bags(*batch_for(bags, 0))
    for table in (Table(3, 4), HostTable(3, 4)):
        with pytest.raises(RuntimeError, match="no virtual table"):
            EmbeddingBags([table]).commit()


def test_ctrl_c_within_a_step_lets_it_finish(places):
    def clock():  # is read within a step, before its rows change
        if optimizer.step_count == 4 and unsent:
            signal.raise_signal(unsent.pop())
        return 0

    unsent = [signal.SIGINT]
    bags, optimizer = trained([places.table(BackendType.DRAM_SSD, clock=clock)])
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(bags, optimizer, range(10))
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    bags.close()
    assert_reopens_at(5, [places.table(BackendType.DRAM_SSD)])


def test_half_a_restore_is_never_committed(places, tmp_path):
    def fail(ids):
        raise StoreError("injected")

    bags, _ = trained([places.table(SSD)], range(5))
    bags.commit()
    bags.snapshot(tmp_path / "rows.zip")
    bags.virtual_table(0).durable.erase = fail
    with pytest.raises(StoreError, match="injected"):
        bags.restore(tmp_path / "rows.zip")
        bags.commit()
    with pytest.raises(StoreError, match="injected"):
        bags.commit()


def test_a_dropped_module_gives_up_its_lock_and_commits_nothing(places, tier, caplog):
    trained([places.table(tier)], range(10))
    assert_reopens_at(0, [places.table(tier)])
    assert "without the later steps" in caplog.text


def test_one_hundred_kills():
    """A killed process loses nothing that the kernel has, so a slow disk would only add time."""
    pytest.importorskip("rocksdict")
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with TemporaryDirectory(dir=memory) as folder, Server(Path(folder)) as server:
        output = run_python("-m", "tests.virtual.crashes", 100, folder, server.url(), **WITH_TESTS)
    steps, within_commits = map(int, output.split()[-2:])
    assert steps > 15 and 10 < within_commits < 100


@pytest.mark.parametrize("stage", ["prepare", "publish"])
@pytest.mark.parametrize("failing", [0, 1])
def test_tables_commit_together_or_not_at_all(places, tier, stage, failing):
    def fail(*arguments):
        raise StoreError("injected")

    tables = [places.table(SSD, name="a"), places.table(tier, name="b")]
    bags, optimizer = trained(tables, range(5))
    bags.commit()
    train(bags, optimizer, range(5, 10))
    setattr(bags.virtual_table(failing).durable, stage, fail)
    with pytest.raises(StoreError, match="injected"):
        bags.close()
    bags.close(commit=False)
    assert_reopens_at(5 if stage == "prepare" else 10, tables)


def test_a_table_that_lost_its_peers_commit_is_refused(places):
    tables = [places.table(SSD, name=name) for name in "ab"]
    trained(tables, range(3))[0].close()
    shutil.rmtree(tables[1].path)
    with pytest.raises(StoreError, match="'b' is not at that commit now"):
        EmbeddingBags(tables)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 4}, "width is 8, not 4"),
        ({"dtype": torch.bfloat16}, "type is torch.float32, not torch.bfloat16"),
        ({"seed": 1}, "seed is 0, not 1"),
        ({"init_range": (0, 1)}, r"init_range is unset, not \[0.0, 1.0\]"),
    ],
)
def test_another_definition_is_refused_and_changes_nothing(places, tier, options, message):
    trained([places.table(tier)], range(5))[0].close()
    before = files_in(places.folder)
    with pytest.raises(ValueError, match=message):
        EmbeddingBags([places.table(tier, **options)])
    assert files_in(places.folder) == before
    assert_reopens_at(5, [places.table(tier)])


@pytest.mark.parametrize("rule", ["SGD", "Adagrad", "Adam"])
def test_another_optimizer_layout_is_refused_and_changes_nothing(places, tier, rule):
    trained([places.table(tier)], range(5))[0].close()
    bags = EmbeddingBags([places.table(tier)])
    with pytest.raises(ValueError, match=r"optimizer layout \(state.momentum1 float32\[1\]\)"):
        getattr(optim, rule)(bags)
    bags.close()
    assert_reopens_at(5, [places.table(tier)])


def test_a_second_writer_is_refused(places, tier):
    table = places.table(tier)
    bags, optimizer = trained([table], range(10))
    with pytest.raises(StoreError, match="in use"):
        EmbeddingBags([table])
    if tier in (SSD, PS):
        place = f"url={table.url!r}" if table.url else f"path={str(table.path)!r}"
        program = (
            "from kernelgen import EmbeddingBags, StoreError, VirtualTable\n"
            f"try: EmbeddingBags([VirtualTable(8, 't', backend={tier.name!r}, {place})])\n"
            "except StoreError as error: print(error)"
        )
        assert "in use" in run_python("-c", program)
    train(bags, optimizer, range(10, 15))
    bags.close()
    assert_reopens_at(15, [table])


@pytest.mark.parametrize("option", ["client_name=app", "decode_responses=True", "protocol=3"])
def test_a_url_meant_for_other_clients_keeps_the_lock_and_the_rows(places, option):
    table = places.table(PS)
    table = replace(table, url=f"{table.url}?{option}")
    bags, _ = trained([table], range(5))
    with pytest.raises(StoreError, match="in use"):
        EmbeddingBags([table])
    bags.close()
    assert_reopens_at(5, [table])


def test_a_server_is_reached_without_hiredis(places):
    table = places.table(PS)
    trained([table], range(5))[0].close()
    program = (
        "import sys; sys.modules['hiredis'] = None\n"
        "from kernelgen import EmbeddingBags, VirtualTable\n"
        f"bags = EmbeddingBags([VirtualTable(8, 't', backend='ps', url={table.url!r})])\n"
        "print(len(bags.virtual_table(0).export().ids))"
    )
    assert int(run_python("-c", program)) == len(expected_after(range(5))["t"]["ids"])


def test_a_folder_with_other_files_is_left_alone(places):
    table = places.table(SSD)
    (table.path / "work").mkdir(parents=True)
    (table.path / "work" / "thesis.txt").write_text("precious")
    with pytest.raises(StoreError, match="not a virtual table's folder"):
        EmbeddingBags([table])
    assert list(files_in(table.path).values()) == [b"precious"]


def test_a_newer_format_is_refused(places):
    table = places.table(SSD)
    trained([table], range(2))[0].close()
    manifest = table.path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 4}))
    before = files_in(table.path)
    with pytest.raises(StoreError, match="format version 4"):
        EmbeddingBags([table])
    assert files_in(table.path) == before


@pytest.fixture
def version_1(tmp_path):
    pytest.importorskip("rocksdict")
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "store")
    return VirtualTable(3, "t", dtype=torch.float16, path=tmp_path / "store")


def test_a_version_1_store_opens(version_1):
    bags = EmbeddingBags([version_1])
    assert optim.RowwiseAdagrad(bags).step_count == 1
    rows = bags.virtual_table(0).export()
    assert rows.ids.tolist() == [-(2**63), -1, 0, 2**63 - 1]
    assert rows.weights.tolist() == [[0, 0, 0], [1, 2, 3], [4, 5, 6], [6.5, 7.5, 8.5]]
    assert rows.states["momentum1"].tolist() == [0, 0, 0, 4]
    assert rows.updates.tolist() == [1, 1, 1, 2]
    assert rows.updated_at.tolist() == [1000.5] * 4
    unseen = bags.virtual_table(0).read([42]).weights
    assert unseen.tolist() == [[0.5537109375, 1.107421875, -1.5400390625]]


def test_a_version_1_store_takes_any_init_range_and_its_next_commit_keeps_it(version_1):
    table = replace(version_1, init_range=(2, 3))
    bags = EmbeddingBags([table])
    before = contents(bags), bags.virtual_table(0).read([42]).weights
    assert (before[1] >= 2).all()
    bags.commit()
    bags.close()
    for other in (None, (2, 4)):
        with pytest.raises(ValueError, match=r"init_range is \[2.0, 3.0\]"):
            EmbeddingBags([replace(table, init_range=other)])
    bags = EmbeddingBags([replace(table, init_range=[2.0, 3.0])])
    assert_same((contents(bags), bags.virtual_table(0).read([42]).weights), before)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 4
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("damage", [flip_a_bit, truncate, Path.unlink], ids=lambda f: f.__name__)
@pytest.mark.parametrize("pattern", ["manifest.json", "*/*.sst", "*/MANIFEST*", "*/CURRENT"])
@pytest.mark.parametrize("use", ["lookup", "scan"])
def test_a_damaged_file_is_an_error_and_never_a_miss(places, pattern, damage, use):
    table = places.table(SSD)
    trained([table], range(30))[0].close()
    damage(next(table.path.glob(pattern)))
    with pytest.raises(StoreError, match=r"damaged|Corruption"), torch.no_grad():
        bags = EmbeddingBags([table])
        bags(IDS, torch.tensor([0, len(IDS)])) if use == "lookup" else contents(bags)


@contextmanager
def files_cannot_grow(folder):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_write_that_fails_keeps_the_last_commit(places):
    table = places.table(BackendType.DRAM_SSD)
    bags, optimizer = trained([table], range(10))
    bags.commit()
    train(bags, optimizer, range(10, 30))
    with files_cannot_grow(table.path), pytest.raises(StoreError, match="cannot commit"):
        bags.close()
    assert_reopens_at(10, [table])


def fill_the_disk_while_training(folder):
    table = VirtualTable(8, "t", backend="dram_ssd", path=folder / "t", cache_rows=24)
    bags, optimizer = trained([table], range(10))
    bags.commit()
    with pytest.raises(OSError, match="No space"):
        (folder / "ballast").write_bytes(bytes(5 << 20))
    with pytest.raises(StoreError, match="No space"):
        train(bags, optimizer, range(10, 30))
    with pytest.raises(StoreError, match="No space"):
        bags.commit()
    (folder / "ballast").unlink()
    train(bags, optimizer, range(optimizer.step_count, 30))
    bags.commit()
    train(bags, optimizer, range(30, 40))
    with pytest.raises(OSError, match="No space"):
        (folder / "ballast").write_bytes(bytes(5 << 20))
    with pytest.raises(StoreError, match="No space"):
        bags.close()
    (folder / "ballast").unlink()
    bags.close()
    assert_reopens_at(40, [table])


def test_a_full_disk(tmp_path):
    """On a small file system that only the test's own process can see."""
    pytest.importorskip("rocksdict")
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=4m tmpfs "$0"'
    if not shutil.which("unshare") or subprocess.run([*private, mount, tmp_path]).returncode:
        pytest.skip("cannot mount a private file system")
    program = (
        f"import sys; sys.path[:0] = {[str(ROOT), str(ROOT / 'src')]}\n"
        "from tests.virtual.test_durability import *\n"
        "fill_the_disk_while_training(Path(sys.argv[1]))"
    )
    command = [*private, f'{mount} && exec "$1" -c "$2" "$0"', tmp_path, sys.executable, program]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("tier", [SSD, BackendType.DRAM_SSD])
def test_closing_on_a_full_disk_can_be_tried_again(places, monkeypatch, tier):
    bags, _ = trained([places.table(tier)], range(10))
    full = shutil.disk_usage(ROOT)._replace(free=0)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: full)
        with pytest.raises(StoreError, match="No space"):
            bags.close()
    bags.close()
    assert_reopens_at(10, [places.table(tier)])


def test_closing_commits_a_step_count_that_was_only_set(places):
    trained([places.table(SSD)], range(2))[0].close()
    bags, optimizer = trained([places.table(SSD)])
    optimizer.step_count = 50
    bags.close()
    assert trained([places.table(SSD)])[1].step_count == 50


def test_only_a_tables_own_commits_are_cleared_away(places):
    table = places.table(SSD, keep_commits=1)
    trained([table], range(2))[0].close()
    (first,) = table.path.glob("commit-*")
    backup = shutil.copytree(first, first.with_suffix(".backup"))
    trained([table], range(2, 4))[0].close()
    assert backup.is_dir() and not first.exists()


def test_rows_whose_write_back_fails_are_kept_until_it_works(places):
    def fail(ids, records):
        raise StoreError("injected")

    bags, optimizer = trained([places.table(BackendType.DRAM_SSD)], range(10))
    store = bags.virtual_table(0).durable
    store.put = fail
    with pytest.raises(StoreError, match="injected"):
        train(bags, optimizer, range(10, 20))
    del store.put
    train(bags, optimizer, range(optimizer.step_count, 20))
    assert_same(contents(bags), expected_after(range(20)))


def on_server(server):
    return VirtualTable(8, "t", backend="ps", url=server.url(), cache_rows=24)


@pytest.mark.parametrize("appendonly", ["no", "yes"])
def test_a_server_killed_in_mid_run_comes_back_at_the_last_commit(tmp_path, appendonly):
    with Server(tmp_path, "--appendonly", appendonly) as server:
        bags, optimizer = trained([on_server(server)], range(10))
        bags.commit()
        train(bags, optimizer, range(10, 20))
        server.kill()
        with pytest.raises(StoreError, match=r"127\.0\.0\.1"):
            train(bags, optimizer, range(20, 30))
        server.start()
        with pytest.raises(StoreError, match="reopen"):  # what it wrote back may be gone
            bags.close()
        assert_reopens_at(10, [on_server(server)])


def test_a_timeout_is_an_error_and_never_a_miss(server):
    table = VirtualTable(8, "t", backend="ps", url=f"{server.url()}?socket_timeout=1")
    bags, optimizer = trained([table], range(3))
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(StoreError, match="Timeout"):
        train(bags, optimizer, range(3, 5))
    assert optimizer.step_count == 3


def test_a_server_that_is_down_or_may_evict_is_refused(server):
    with server.client() as client:
        client.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(StoreError, match="must be noeviction"):
        EmbeddingBags([on_server(server)])
    server.kill()
    url = server.url().replace("//", "//:secret@")
    with pytest.raises(StoreError, match="cannot reach") as caught:
        EmbeddingBags([VirtualTable(8, backend="ps", url=url)])
    assert "secret" not in str(caught.value)


def test_a_full_server_loses_nothing(server):
    bags, optimizer = trained([on_server(server)], range(10))
    with server.client() as client:
        client.config_set("maxmemory", 1)
        with pytest.raises(StoreError, match=r"OOM|maxmemory"):
            train(bags, optimizer, range(10, 20))
        client.config_set("maxmemory", 0)
    train(bags, optimizer, range(optimizer.step_count, 20))
    bags.close()
    assert_reopens_at(20, [on_server(server)])


def test_closing_on_a_full_server_can_be_tried_again(server):
    bags, _ = trained([on_server(server)], range(10))
    with server.client() as client:
        client.config_set("maxmemory", 1)
        with pytest.raises(StoreError, match="maxmemory"):
            bags.close()
        client.config_set("maxmemory", 0)
    bags.close()
    assert_reopens_at(10, [on_server(server)])


def test_rows_missing_from_the_server_are_noticed(server):
    trained([on_server(server)], range(10))[0].close()
    with server.client() as client:
        client.delete(client.keys("kernelgen:t:rows:*")[0])
    with pytest.raises(StoreError, match="damaged"):
        EmbeddingBags([on_server(server)])


@pytest.mark.parametrize(
    ("tier", "module", "extra"), [(SSD, "rocksdict", "ssd"), (PS, "redis", "ps")]
)
def test_a_missing_extra_names_its_install_command(places, monkeypatch, tier, module, extra):
    table = places.table(tier)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'kernelgen\[{extra}\]'"):
        EmbeddingBags([table])
