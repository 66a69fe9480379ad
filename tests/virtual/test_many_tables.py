"""Work on a module's cache does not repeat for each of its tables."""

from unittest import mock

from kernelgen import EmbeddingBags, VirtualTable
from kernelgen.virtual import placement
from tests.virtual.rig import assert_same, contents, trained

TABLES = [VirtualTable(4, f"t{index}", cache_rows=16) for index in range(20)]


def test_a_restore_that_changes_layouts_rebuilds_the_cache_once_at_most(device, tmp_path):
    source, _ = trained(TABLES, range(2))
    source.snapshot(tmp_path / "rows.zip")
    bags = EmbeddingBags(TABLES, device=device)
    with mock.patch.object(placement, "Slabs", wraps=placement.Slabs) as builds:
        bags.restore(tmp_path / "rows.zip")
        assert_same(contents(bags), contents(source))
    assert builds.call_count <= 1
