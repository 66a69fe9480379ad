"""Tables on servers as people run them: managed, restricted, full, or left by an older release."""

import json
import resource
import signal
import traceback
import zlib
from urllib.parse import quote

import pytest
import torch

from kernelgen import EmbeddingBags, StoreError, VirtualTable
from kernelgen.stores.encoding import encode_ids, encode_records
from kernelgen.stores.manifest import StoreFull
from kernelgen.stores.server import ServerStore
from kernelgen.stores.server.url import Url
from tests.processes import ROOT, run_python
from tests.virtual.rig import Server, assert_same, contents, expected_after, train, trained
from tests.virtual.test_server_store import (
    EMPTY,
    LAYOUT,
    UNCOMMITTED,
    C,
    D,
    commit,
    keys_of,
    looked_up,
    names,
    opened,
    write,
)

WRITER_RIGHTS = """+get +mget +set +del +unlink +exists +hget +hmget +hset +hsetnx +hdel +hexists
+hlen +hscan +eval +multi +discard +info +client|setname +client|list +memory|usage"""


def test_a_database_that_is_no_number_is_not_taken_for_the_first():
    with pytest.raises(ValueError, match="must be a number"):
        Url.parse("redis://localhost/rows")
    assert Url.parse("redis://localhost/3").pool.connection_kwargs["db"] == 3


def tables_at(url):
    return [VirtualTable(8, name, backend="ps", url=url, cache_rows=24) for name in "ab"]


def assert_holds(steps, url):
    bags = EmbeddingBags(tables_at(url))
    assert_same(contents(bags), expected_after(range(steps), "ab"))
    bags.close()


def commands_run(client):
    return {name.removeprefix("cmdstat_") for name in client.info("commandstats")}


def with_rights(server, rights):
    with server.client() as client:
        client.execute_command("ACL", "SETUSER", *f"user on >word ~kernelgen:* {rights}".split())
    return server.url().replace("//", "//user:word@")


@pytest.mark.parametrize(
    ("kind", "policy", "expected"),
    [
        ("redis", None, {"bgsave"}),
        ("valkey", None, {"bgsave"}),
        ("redis", "always", set()),
        ("valkey", "always", set()),
        ("valkey", "everysec", {"bgrewriteaof"}),
        ("valkey", "no", {"bgrewriteaof"}),
        ("redis8", "everysec", {"waitaof"}),
        ("redis8", "no", {"bgrewriteaof"}),
    ],
)
def test_a_commit_persists_in_a_way_that_the_server_honours(tmp_path, kind, policy, expected):
    options = ["--appendonly", "yes", "--appendfsync", policy] if policy else []
    with Server(tmp_path, *options, kind=kind) as server:
        trained(tables_at(server.url()), range(3))[0].close()
        with server.client() as client:
            assert commands_run(client) & {"bgsave", "bgrewriteaof", "waitaof"} == expected
        server.kill()
        server.start()
        assert_holds(3, server.url())


def test_a_sync_that_never_comes_gives_way_to_a_rewrite(tmp_path):
    with Server(tmp_path, "--appendonly", "yes", "--appendfsync", "no", kind="redis8") as server:
        store = opened(with_rights(server, "+@all -config") + "?socket_timeout=2")
        write(store, C)
        commit(store, "c", C)
        assert commands_run(server.client()) >= {"bgrewriteaof", "waitaof"}


@pytest.mark.parametrize("kind", ["redis", "valkey"])
@pytest.mark.parametrize("removed_by", ["rename", "rights"])
def test_a_server_that_cannot_save_is_refused_on_opening(tmp_path, kind, removed_by):
    options = ["--rename-command", "BGSAVE", ""] if removed_by == "rename" else []
    with Server(tmp_path, *options, kind=kind) as server:
        url = server.url() if options else with_rights(server, WRITER_RIGHTS)
        with pytest.raises(StoreError, match=r"refuses BGSAVE.*persist=no"):
            EmbeddingBags(tables_at(url))
        assert not server.client().keys()
        bags, optimizer = trained(tables_at(url + "?persist=No"), range(3))
        bags.commit()
        train(bags, optimizer, range(3, 6))
        assert bags.virtual_table(0).statistics()
        bags.close(commit=False)
        assert_holds(3, url + "?persist=no")


@pytest.mark.parametrize("command", ["client|list", "unlink", "hsetnx", "info", "eval"])
def test_a_command_that_is_needed_later_is_asked_for_on_opening(server, command):
    url = with_rights(server, f"+@all -{command}")
    with pytest.raises(StoreError, match=f"(?i){command.replace('|', '.')}"):
        EmbeddingBags(tables_at(url))
    assert not server.client().keys()


@pytest.mark.parametrize("kind", ["redis", "valkey"])
@pytest.mark.parametrize("saves", ["", "3600 1000000"])  # with these, a failed save stops writes
def test_a_server_whose_disk_is_full_loses_nothing(tmp_path, kind, saves):
    with Server(tmp_path, kind=kind) as server:
        server.client().config_set("save", saves)
        bags, _ = trained(tables_at(server.url()), range(5))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100, limits[1]))
        for _ in range(2):
            with pytest.raises(StoreFull, match="disk"):
                bags.close()
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        bags.close()
        server.kill()
        server.start()
        assert_holds(5, server.url())


def test_a_writer_goes_on_after_a_timeout(server):
    store = opened(f"{server.url()}?socket_timeout=1")
    write(store, C)
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(StoreError, match="Timeout"):
        write(store, UNCOMMITTED)
    server.process.send_signal(signal.SIGCONT)
    write(store, UNCOMMITTED)
    commit(store, "d", D)
    assert looked_up(store, "d") == D and looked_up(store, "") == {}


def test_a_reader_outlives_a_restart_and_a_writer_does_not(server):
    store = opened(server.url())
    write(store, C)
    commit(store, "c", C)
    write(store, UNCOMMITTED)
    reader = opened(server.url(), read_only=True)
    server.kill()
    server.start()
    assert looked_up(reader) == C
    with pytest.raises(StoreError, match="restarted"):
        looked_up(store)
    assert store.is_lost


FORKS_AND_DIES = """
import os, sys
from kernelgen.stores.server import ServerStore

(started, report), (release, _) = os.pipe(), os.pipe()
if not (writer := os.fork()):
    store = ServerStore(sys.argv[1], "t")
    if not os.fork():
        os.close(_)
        os.write(report, b".")
        os.read(release, 1)
    os._exit(0)
os.waitpid(writer, 0)
os.read(started, 1)
print(ServerStore(sys.argv[1], "t").history)
"""


def test_a_dead_writers_child_does_not_hold_its_lock(server):
    assert run_python("-c", FORKS_AND_DIES, server.url(), PYTHONPATH=f"{ROOT / 'src'}") == "[]\n"


@pytest.mark.parametrize("separator", ["/", "?", "#", "/@", "?a=", "[", "?socket_timeout="])
@pytest.mark.parametrize(
    "form", ["redis://:{}@{host}", "rediss://me:{}@{host}/0", "unix://:{}@{path}"]
)
@pytest.mark.parametrize("start", ["s3cr3t", "31337"])
def test_no_part_of_an_unescaped_password_is_quoted(
    shared_server, tmp_path, form, start, separator
):
    where = {"host": f"127.0.0.1:{shared_server.port}", "path": tmp_path / "socket"}
    url = form.format(f"{start}{separator}t41l", **where)
    with pytest.raises(ValueError, match="must be escaped") as caught:
        Url.parse(url)
    shown = "".join(traceback.format_exception_only(caught.value))
    assert start not in shown and "t41l" not in shown and caught.value.__context__ is None


def test_an_escaped_password_works_and_a_wrong_one_is_not_quoted(tmp_path):
    with Server(tmp_path) as server:
        server.client().config_set("requirepass", password := "s3/cr?3#t@")
        escaped = quote(password, safe="")
        for url in (
            server.url().replace("//", f"//:{escaped}@"),
            f"{server.url()}?password={escaped}",
        ):
            opened(url).close()
            with pytest.raises(StoreError, match="cannot reach") as caught:
                opened(url.replace("s3", "s3x"))
            assert "s3x" not in str(caught.value)


@pytest.mark.parametrize(
    ("option", "message"), [("persist=maybe", "yes or no"), ("presist=no", "presist")]
)
def test_a_bad_option_is_named(shared_server, option, message):
    with pytest.raises(ValueError, match=message):
        EmbeddingBags(tables_at(f"{shared_server.url()}?{option}"))


def older_manifest(version, name, rows):
    body = {"table": "t", "layout": LAYOUT.to_json(), "seed": 0, "rows": len(rows)}
    body |= {"progress": None, "commit": name, "peers": ["u"], "contents": {}}
    body |= {"init_range": "unset"} if version == 2 else {}
    checksum = zlib.crc32(json.dumps(body, sort_keys=True).encode())
    return json.dumps({"format_version": version, "checksum": checksum, **body})


def leave_as_an_older_release(client, version, crash):
    """It had committed C, and was on its way to D."""

    def set_record(kind, id_, value):
        record = encode_records(torch.full((1, LAYOUT.words), value))[0] if value else b""
        key = f"kernelgen:t:{kind}:{(id_ >> 58) + 32}"
        client.hset(key, encode_ids(torch.tensor([id_]))[0], record)

    client.set("kernelgen:t:manifest", older_manifest(version, "c", C))
    client.set("kernelgen:t:owner", "kernelgen-gone" if crash else "")
    for id_, value in (D if crash else C).items():
        set_record("rows", id_, value)
    for id_ in UNCOMMITTED if crash else ():
        set_record("undo", id_, C.get(id_, 0))
    if crash in ("prepared", "decided"):
        client.set("kernelgen:t:prepared", older_manifest(version, "d", D))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("crash", [None, "training", "prepared", "decided"])
def test_a_store_of_an_older_format_opens_whole(server, version, crash):
    client = server.client()
    leave_as_an_older_release(client, version, crash)
    reader = opened(server.url(), read_only=True)
    assert looked_up(reader) == C
    store = ServerStore(server.url(), "t")
    if crash == "decided":
        store.publish()
    store.open(EMPTY)
    rows = D if crash == "decided" else C
    assert looked_up(store) == rows

    def stored_version():
        return json.loads(client.get("kernelgen:t:manifest"))["format_version"]

    assert crash or stored_version() == version
    write(store, dict.fromkeys(rows, 9))
    assert stored_version() == 3 and b"kernelgen:t:prepared" not in keys_of(client)
    commit(store, "e", rows)
    assert names(store) == (["c", "d", "e"] if crash == "decided" else ["c", "e"])
    assert looked_up(reader) == C
    store.checkout("c")
    assert looked_up(store) == C
