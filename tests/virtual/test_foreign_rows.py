"""Rows that another optimizer left, or that damage has changed, are refused with nothing lost."""

import pytest

from kernelgen import BackendType, EmbeddingBags, StoreError, VirtualTable, optim
from kernelgen.virtual.rows.trained_by import describe
from tests.virtual.rig import assert_same, contents, train, trained
from tests.virtual.test_evictions import NEW_IN_3, edit_snapshot

OTHER_MEANINGS = [
    ("MomentumSGD", "Adagrad"),
    ("Adagrad", "MomentumSGD"),
    ("LARS", "MomentumSGD"),
    ("RowwiseRMSprop", "GlobalDecayRowwiseAdagrad"),
]


@pytest.mark.parametrize(("first", "second"), OTHER_MEANINGS)
def test_states_of_the_same_layout_and_another_meaning(places, tmp_path, first, second):
    tables, message = [places.table(BackendType.SSD)], f"states of {first}, .* to {second}"
    bags, optimizer = trained(tables, range(2), rule=first)
    with pytest.raises(ValueError, match=message):
        getattr(optim, second)(bags)
    train(bags, optimizer, [2])
    bags.snapshot(tmp_path / "rows.zip")
    bags.close()
    with EmbeddingBags(tables) as bags:  # a commit with no optimizer keeps the name
        bags.virtual_table(0).write([5])
    with pytest.raises(ValueError, match=message):
        trained(tables, rule=second)
    with pytest.raises(ValueError, match=message):
        trained([VirtualTable(8, "t")], rule=second)[0].restore(tmp_path / "rows.zip")


@pytest.mark.parametrize("rules", [("Adam", "LAMB"), ("RowwiseAdagrad", "EMARowwiseAdagrad")])
def test_rules_that_share_their_states_go_on_from_each_other(rules):
    bags, _ = trained([VirtualTable(8)], range(2), rule=rules[0])
    assert getattr(optim, rules[1])(bags).step_count == 2


def test_the_stored_name_of_a_private_class_stays():
    assert describe(optim.RowwiseAdagrad.declared)["states"] == {"momentum1": "_Rowwise"}


def test_format_2_is_judged_by_its_values(tmp_path):
    path = tmp_path / "rows.zip"
    trained([VirtualTable(8, "t")], range(2), rule="MomentumSGD")[0].snapshot(path)
    edit_snapshot(path, NEW_IN_3, format_version=2)
    (bags := EmbeddingBags([VirtualTable(8, "t")])).restore(path)
    with pytest.raises(ValueError, match=r"another optimizer, .* to Adagrad"):
        optim.Adagrad(bags)
    assert optim.MomentumSGD(bags).step_count == 2


@pytest.fixture
def saved(tmp_path):
    """A module, and a snapshot of it."""
    bags, _ = trained([VirtualTable(1, name) for name in "ab"], range(1))
    bags.snapshot(tmp_path / "rows.zip")
    return bags, tmp_path / "rows.zip"


def test_a_snapshot_with_any_byte_changed_is_refused_or_whole(saved):
    bags, path = saved
    data, expected, refused = path.read_bytes(), contents(bags), 0
    for at in [*range(60), *range(60, len(data) - 260, 23), *range(len(data) - 260, len(data))]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            bags.restore(path)
        except StoreError:
            refused += 1
        assert_same(contents(bags), expected)
    assert refused > 200


@pytest.mark.parametrize(
    "changes",
    [
        {"contents": {"chunks": 10**9}},
        {"contents": []},
        {"rows": 1},
        {"seed": "1"},
        {"seed": 2**70},
        {"progress": {"step": 1}},
        {"distribution": [0, 1]},
        {"downtime": [3]},
        {"layout": {"weights": ["weights", "nn", [1]], "states": None}},
    ],
    ids=str,
)
def test_a_manifest_that_makes_no_sense(saved, changes):
    bags, path = saved
    edit_snapshot(path, **changes)
    with pytest.raises(StoreError, match="damaged"):
        bags.restore(path)


def test_a_missing_file_or_folder_is_named(saved):
    bags, path = saved
    for call in bags.restore, bags.snapshot:
        with pytest.raises(FileNotFoundError, match=r"no such/x\.zip"):
            call(path.parent / "no such" / "x.zip")
