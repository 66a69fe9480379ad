"""Work on a module's cache does not repeat for each of its tables."""

from unittest import mock

import torch

from kernelgen import EmbeddingBags, VirtualTable, optim
from kernelgen.virtual import placement
from tests.virtual.rig import assert_same, contents, train, trained

TABLES = [VirtualTable(4, f"t{index}", cache_rows=16) for index in range(20)]


def test_a_restore_that_changes_layouts_rebuilds_the_cache_once_at_most(device, tmp_path):
    source, _ = trained(TABLES, range(2))
    source.snapshot(tmp_path / "rows.zip")
    bags = EmbeddingBags(TABLES, device=device)
    with mock.patch.object(placement, "Slabs", wraps=placement.Slabs) as builds:
        bags.restore(tmp_path / "rows.zip")
        assert_same(contents(bags), contents(source))
    assert builds.call_count <= 1


def test_one_launch_for_each_type_finds_that_no_sweep_is_due():
    bags = EmbeddingBags([*TABLES, VirtualTable(8, "narrow", dtype=torch.float16)])
    optimizer = optim.EMARowwiseAdagrad(bags, step_ema=4)
    state = optimizer.updater.state
    with mock.patch.object(state, "kernel", wraps=state.kernel) as launches:
        train(bags, optimizer, range(3))
    assert launches.call_count == 3 * 2 and not state.swept.any()
    train(bags, optimizer, [3])
    assert state.swept.tolist() == [4] * 21
