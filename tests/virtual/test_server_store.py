"""The server's store, held to a dictionary: its commits, its readers, and failures at each step."""

import random
import threading
from contextlib import ExitStack
from dataclasses import replace
from itertools import count, product

import pytest
import torch

from kernelgen import StoreError, VirtualTable
from kernelgen.stores.manifest import Manifest, StoreFull, StoreInUse, UnknownCommit
from kernelgen.stores.server import ServerStore
from kernelgen.stores.server.connection import Connection
from kernelgen.tables.table import FIRST_ID, LAST_ID
from tests.virtual.rig import Server

EMPTY = Manifest.of_empty(VirtualTable(2, "t"))
LAYOUT = EMPTY.layout
IDS = [FIRST_ID, -1, *range(8), LAST_ID]
PROBES = torch.tensor(IDS)


@pytest.fixture(params=["redis", "valkey"])
def client(request, shared_servers):
    server = shared_servers(request.param)
    with server.client() as client:
        client.flushall()
        client.url = f"{server.url()}?persist=no"
        yield client
        client.config_set("maxmemory", 0)


def opened(url, commit=None, read_only=False):
    with ExitStack() as on_failure:
        store = ServerStore(url, "t", read_only)
        on_failure.callback(store.close)
        store.open(EMPTY, commit)
        on_failure.pop_all()
    return store


def write(store, rows):
    """Gives each id a record that is all one number. 0 erases."""
    ids = torch.tensor(sorted(rows))
    values = torch.tensor([rows[id_] for id_ in ids.tolist()])
    store.put(ids[values > 0], values[values > 0, None].expand(-1, LAYOUT.words))
    store.erase(ids[values == 0])


def after(rows, changes):
    return {id_: value for id_, value in (rows | changes).items() if value}


def manifest_for(name, rows):
    return replace(EMPTY, commit=name, rows=len(rows), sightings=name.encode() * 3)


def commit(store, name, rows):
    store.prepare(manifest_for(name, rows))
    store.publish()


def as_rows(ids, records):
    assert (records == records[:, :1]).all()
    return after({}, dict(zip(ids.tolist(), records[:, 0].tolist(), strict=True)))


def looked_up(store, name=None, ids=PROBES):
    return as_rows(ids, store.get(ids) if name is None else store.view(name).get(ids, LAYOUT))


def listed(source):
    return [id_ for chunk in source.ids(FIRST_ID, LAST_ID) for id_ in chunk.tolist()]


def names(store):
    return [manifest.commit for manifest in store.history]


def keys_of(client):
    return {key: client.dump(key) for key in client.scan_iter()}


A = {FIRST_ID: 1, 0: 1, 1: 1, 2: 1, 3: 1}
STEPS = {"b": {0: 2, 1: 0, 4: 2}, "c": {0: 3, 1: 3, 2: 0, 5: 3}}
B = after(A, STEPS["b"])
C = after(B, STEPS["c"])
UNCOMMITTED = {FIRST_ID: 0, 0: 4, 2: 4, 3: 4, LAST_ID: 4}
D = after(C, UNCOMMITTED)
COMMITS = {"": {}, "a": A, "b": B, "c": C, "d": D, "back": A}


def with_history(client):
    """Commits a, b and c, and changes some rows after that."""
    client.flushall()
    store = opened(client.url)
    for name, changes in {"a": A, **STEPS}.items():
        write(store, changes)
        commit(store, name, COMMITS[name])
    write(store, UNCOMMITTED)
    return store


def assert_commits_whole(store):
    for name in names(store):
        store.verify(name)
        assert looked_up(store, name) == COMMITS[name], name


@pytest.mark.parametrize("seed", range(2))
def test_random_use_matches_a_dictionary(client, seed):
    draw = random.Random(seed)
    store, rows, kept = opened(client.url), {}, {"": {}}
    reader = opened(client.url, read_only=True)
    for step in range(1, 70):
        action = draw.choice(["commit", "commit", "give up", "drop", "checkout", "reopen"])
        changes = {id_: draw.choice([0, step, step]) for id_ in draw.sample(IDS, 3)}
        write(store, changes)
        rows, name = after(rows, changes), draw.choice(list(kept))
        if action == "commit":
            commit(store, str(step), rows)
            kept[str(step)] = rows
            assert store.current.sightings == manifest_for(str(step), rows).sightings
        elif action == "give up":
            store.prepare(manifest_for(str(step), rows))
        elif action == "drop" and name != names(store)[-1]:
            store.drop([name])
            del kept[name]
        elif action == "checkout":
            store.checkout(name)
            rows = kept[name]
        elif action == "reopen":
            store.close()
            store, rows = opened(client.url, name), kept[name]
            assert store.current.sightings == name.encode() * 3
        assert looked_up(store) == rows
        reader.refresh()
        assert names(store) == names(reader) == list(kept)
        for name, expected in kept.items():
            assert looked_up(reader, name) == expected
        if step % 8 == 0:
            since, until = draw.choices(list(kept), k=2)
            assert listed(store) == sorted(rows)
            assert listed(reader.view(since)) == sorted(kept[since])
            changed = [id_ for ids in reader.changed_ids(since, until) for id_ in ids.tolist()]
            assert changed == sorted(set(changed))
            assert set(changed) >= {id_ for id_, _ in kept[since].items() ^ kept[until].items()}
    commit(store, "last", rows)
    store.drop(list(kept))
    assert not client.keys("*undo*") and len(client.keys("*sightings*")) == 1
    assert client.hlen("kernelgen:t:sizes") <= len(IDS)


def test_hashes_of_many_pages(client):
    ids = torch.arange(-5, 9000)
    first = dict.fromkeys(ids.tolist(), 1)
    store, rows = opened(client.url), {}
    steps = {"a": first, "b": dict.fromkeys(range(0, 9000, 2), 0), "c": dict.fromkeys(first, 3)}
    for name, changes in steps.items():
        write(store, changes)
        commit(store, name, rows := after(rows, changes))
    assert torch.cat(list(store.changed_ids("b", "a"))).tolist() == list(steps["b"])
    assert listed(store.view("b")) == sorted(after(first, steps["b"]))
    store.drop(["b"])
    store.checkout("a")
    assert looked_up(store, ids=ids) == first and listed(store) == list(first)
    assert looked_up(store, "c", ids) == steps["c"]


def prepare_twice(store):
    store.prepare(manifest_for("never", D))
    store.prepare(manifest_for("d", D))


# Calls on the result of `with_history`, and the rows and commits that they leave.
OPERATIONS = {
    "write": ([lambda store: write(store, {0: 0, 7: 9})], after(D, {0: 0, 7: 9}), "abc"),
    "commit": ([prepare_twice, ServerStore.publish], D, "abcd"),
    "drop": ([lambda store: store.drop(["", "b"])], D, "ac"),
    "roll back": ([lambda store: store.checkout("a")], A, "abc"),
    "open": ([prepare_twice, lambda store: store.open(EMPTY)], C, "abc"),
}


class Cut:
    """Cuts the `at`-th exchange with the server short, after `share` of its commands have run."""

    def __init__(self, monkeypatch, store, at, share):
        self.has_happened, exchanges = False, count()

        def exchange(commands):
            if next(exchanges) != at:
                return Connection._exchange(store._server, commands)
            self.has_happened = True
            Connection._exchange(store._server, commands[: int(share * len(commands))])
            raise InterruptedError

        monkeypatch.setattr(store._server, "_exchange", exchange)


@pytest.mark.parametrize("then", ["calls again", "dies"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_writer_that_is_cut_short_at_any_exchange(shared_server, monkeypatch, operation, then):
    calls, rows, commits = OPERATIONS[operation]
    with shared_server.client() as client:
        client.url = f"{shared_server.url()}?persist=no"
        for at in count():
            store = with_history(client)
            cut = Cut(monkeypatch, store, at, share=(1, 0.5)[at % 2 == (then == "dies")])
            for call in calls:
                try:
                    call(store)
                except InterruptedError:
                    assert_commits_whole(ServerStore(client.url, "t", read_only=True))
                    if then == "dies":
                        break
                    call(store)
            else:
                monkeypatch.undo()
                assert looked_up(store) == rows and "".join(names(store)) == commits
                assert_commits_whole(store)
            store.close()
            store = opened(client.url)
            assert "".join(names(store)) in ("abc", commits)
            assert looked_up(store) == COMMITS[names(store)[-1]]
            assert_commits_whole(store)
            store.close()
            if not cut.has_happened:
                break
    assert at > 1


def test_a_prepared_commit_outlives_later_writes_and_its_writer(client):
    store = with_history(client)
    store.prepare(manifest_for("d", D))
    write(store, dict.fromkeys(IDS, 9))
    store.close()
    store = ServerStore(client.url, "t")
    store.publish()
    store.open(EMPTY)
    assert looked_up(store) == D and store.current.sightings == b"ddd"
    assert_commits_whole(store)


@pytest.mark.parametrize("key", ["sightings:4", "rows:32"])
def test_a_prepared_commit_that_was_damaged_is_not_published(client, key):
    store = with_history(client)
    store.prepare(manifest_for("d", D))
    assert client.delete(f"kernelgen:t:{key}")
    with pytest.raises(StoreError, match="damaged"):
        store.publish()
    assert names(ServerStore(client.url, "t", read_only=True))[-1] == "c"


def move_on(store):
    write(store, dict.fromkeys(IDS, 8))
    commit(store, "x", IDS)
    write(store, dict.fromkeys(IDS, 0))
    commit(store, "y", {})
    store.drop(["", "a", "c", "x"])


DISTURBANCES = {
    "commits and prunes": move_on,
    "restarts": lambda store: store.open(EMPTY),
    "rolls back": lambda store: store.checkout("a"),
}


@pytest.mark.parametrize("disturbance", DISTURBANCES)
def test_a_reader_sees_one_commit_whenever_the_writer_comes_in(client, disturbance):
    reads = [
        (lambda view: as_rows(PROBES, view.get(PROBES, LAYOUT)), B),
        (lambda view: torch.cat(list(view.ids(FIRST_ID, FIRST_ID))).tolist(), [FIRST_ID]),
    ]
    for (read, expected), at in product(reads, range(9)):
        store = with_history(client)
        reader = opened(client.url, "b", read_only=True)

        def exchange(commands, store=store, reader=reader, at=at, exchanges=count()):  # noqa: B008
            if next(exchanges) == at:
                DISTURBANCES[disturbance](store)
            return Connection._exchange(reader._server, commands)

        reader._server._exchange = exchange
        assert read(reader.view("b")) == expected
        store.close()


def test_readers_beside_a_busy_writer(client):
    """Commit n has n in every row, and the writer keeps the first and the last two."""
    store, reads, failures, is_done = opened(client.url), [], [], threading.Event()

    def read():
        reader = opened(client.url, read_only=True)
        while not is_done.is_set():
            reader.refresh()
            for name in names(reader):
                try:
                    reads.append(looked_up(reader, name) == dict.fromkeys(IDS, int(name)))
                except UnknownCommit:
                    failures.append(name)

    threads = [threading.Thread(target=read) for _ in range(2)]
    try:
        for step in range(1, 40):
            write(store, dict.fromkeys(IDS, step))
            commit(store, str(step), IDS)
            store.drop(["", *names(store)[1:-2]])
            write(store, dict.fromkeys(IDS[::2], 0))
            if step % 3 == 0:
                store.checkout(str(step))
            for thread in threads if step == 1 else ():
                thread.start()
    finally:
        is_done.set()
    for thread in threads:
        thread.join()
    assert reads and all(reads) and "1" not in failures


def test_a_reader_whose_commit_is_dropped_says_so_and_can_move(client):
    store = with_history(client)
    reader = opened(client.url, "b", read_only=True)
    changes = reader.changed_ids("b", "c")
    store.drop(["b"])
    for read in (looked_up, listed, lambda _: list(changes), lambda each: each.checkout("b")):
        with pytest.raises(UnknownCommit, match="'b'"):
            read(reader)
    reader.checkout("c")
    assert looked_up(reader) == C and reader.current.sightings == b"ccc"


def test_a_reader_needs_only_read_commands_and_a_store(client):
    with pytest.raises(StoreError, match="does not exist"):
        ServerStore(client.url, "t", read_only=True)
    assert not client.keys()
    store = with_history(client)
    client.execute_command("ACL SETUSER reader reset on >word ~kernelgen:t:* +@read -@dangerous")
    before = keys_of(client)
    reader = opened(client.url.replace("//", "//reader:word@"), "b", read_only=True)
    client.config_set("maxmemory", 1)
    assert looked_up(reader) == B and listed(reader) == sorted(B) and reader.stored_bytes
    assert torch.cat(list(reader.changed_ids("a", "b"))).tolist() == sorted(STEPS["b"])
    reader.close()
    assert keys_of(client) == before and looked_up(store) == D


def test_a_reader_on_a_replica(tmp_path):
    with Server(tmp_path / "first", "--repl-diskless-sync-delay", 0) as first:
        client = first.client()
        client.url = first.url()
        store = with_history(client)
        with Server(tmp_path / "second", "--replicaof", "127.0.0.1", first.port) as replica:

            def wait_for_replica():
                client.set("mark", 1)
                assert client.wait(1, 20_000) == 1

            wait_for_replica()
            reader = opened(replica.url(), read_only=True)
            commit(store, "d", D)
            wait_for_replica()
            assert looked_up(reader) == C
            reader.checkout("d")
            assert looked_up(reader) == D and listed(reader) == sorted(D)


def test_a_full_server_can_erase_commit_drop_and_open_but_not_grow(client):
    store = with_history(client)
    client.config_set("maxmemory", 1)
    with pytest.raises(StoreFull):
        write(store, {0: 9, 7: 9})
    assert looked_up(store) == D
    with pytest.raises(StoreFull):
        store.checkout("a")
    store.checkout("c")
    write(store, dict.fromkeys(C, 0))
    store.close()
    store = opened(client.url)
    assert looked_up(store) == C
    write(store, dict.fromkeys(C, 0))
    commit(store, "none", {})
    store.drop(["b"])
    assert looked_up(store, "a") == A
    store.drop(["", "a", "c"])
    assert not client.keys("*undo*") and not client.keys("*rows*")


def test_a_commit_with_the_wrong_number_of_rows_is_refused(client):
    store = with_history(client)
    with pytest.raises(StoreError, match=f"it has {len(D)} of its {len(C)} rows"):
        commit(store, "d", C)
    assert names(store)[-1] == "c" and store.prepared is None


@pytest.mark.parametrize(
    "use",
    [
        looked_up,
        listed,
        lambda store: looked_up(store, "a"),
        lambda store: write(store, {0: 9}),
        lambda store: commit(store, "d", {}),
        lambda store: store.checkout("a"),
        lambda store: store.drop(["a"]),
    ],
)
def test_an_emptied_server_is_noticed_by_every_call(client, use):
    store, reader = with_history(client), opened(client.url, read_only=True)
    client.flushall()
    with pytest.raises(StoreError, match="keys were deleted"):
        use(store)
    assert store.is_lost and not client.keys()
    with pytest.raises(UnknownCommit):
        looked_up(reader)


@pytest.mark.parametrize("key", ["rows:32", "undo:32.3", "history", "manifest", "sightings:3"])
@pytest.mark.parametrize("read_only", [False, True])
def test_a_deleted_key_is_noticed_on_opening(client, key, read_only):
    with_history(client).close()
    assert client.delete(f"kernelgen:t:{key}")
    before = keys_of(client)
    with pytest.raises(StoreError, match="damaged"):
        opened(client.url, read_only=read_only)
    assert keys_of(client) == before


@pytest.mark.parametrize(("key", "name"), [("rows:32", None), ("rows:32", "c"), ("undo:32.2", "b")])
def test_a_key_that_is_deleted_between_reads_is_never_a_miss(client, key, name):
    store = with_history(client)
    source = store if name is None else opened(client.url, name, read_only=True)
    assert looked_up(source) == COMMITS.get(name, D)
    assert client.delete(f"kernelgen:t:{key}")
    for _ in range(2):
        with pytest.raises(StoreError, match="damaged"):
            looked_up(source)


def test_deleted_rows_are_not_hidden_by_writing_as_many(client):
    store = with_history(client)
    client.delete("kernelgen:t:rows:63")
    with pytest.raises(StoreError, match="damaged"):
        write(store, {LAST_ID: 9})


def test_a_deleted_log_spoils_only_the_commits_that_need_it(client):
    store = with_history(client)
    assert client.delete("kernelgen:t:undo:32.2")
    store.drop(["b"])
    for use in (store.verify, store.checkout, lambda name: store.changed_ids(name, "c")):
        with pytest.raises(StoreError, match="damaged"):
            use("a")
    assert looked_up(store) == D
    store.close()
    assert looked_up(opened(client.url)) == C


def test_connections_that_are_closed_are_made_anew(client):
    store, reader = with_history(client), opened(client.url, read_only=True)
    for use in (lambda: write(store, UNCOMMITTED), lambda: commit(store, "d", D)):
        client.client_kill_filter(_type="normal", skipme=True)
        use()
        assert looked_up(reader) == C
        with pytest.raises(StoreInUse):
            opened(client.url)
    assert looked_up(store, "d") == D and not store.is_lost


@pytest.mark.parametrize("has_left", [False, True])
def test_a_writer_that_was_replaced_while_it_was_away_writes_nothing(client, has_left):
    store = with_history(client)
    client.client_kill_filter(_type="normal", skipme=True)
    other = opened(client.url)
    if has_left:
        other.close()
    before = keys_of(client)
    with pytest.raises(StoreError, match="taken it over"):
        write(store, {0: 9})
    assert store.is_lost
    store.close()
    assert keys_of(client) == before
