"""Dense parameters under FSDP2 and DistributedDataParallel."""

from tests.data_parallel.conftest import one_rank  # noqa: F401
from tests.dense import ranks
from tests.torchrec.ranks import run


def test_two_ranks(tmp_path):
    run(ranks.everything, 2, tmp_path, tmp_path / "checkpoint")


def test_one_rank_reduces_through_its_devices_backend(hardware, one_rank):  # noqa: F811
    ranks.shards_train_like_whole_tensors(hardware)
