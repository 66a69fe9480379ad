"""Train a click model whose tables TorchRec shards over the processes, on synthetic clicks.

Start it with `torchrun --nproc-per-node 2 examples/sharded.py`.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

from kernelgen.fbgemm import OptimType
from kernelgen.torchrec import EmbeddingBagCollectionSharder, local_modules

ROWS = {"user": 2000, "item": 1000}
DIM = 16
BATCH = 256
STEPS = 100


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        configs = [
            EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in ROWS.items()
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.head = nn.Linear(DIM * len(ROWS), 1)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        return self.head(self.tables(features).values()).squeeze(1)


def draw_batch(device: torch.device) -> tuple[KeyedJaggedTensor, Tensor]:
    """A click depends on a hidden trait of the user and of the item."""
    users, items = (torch.randint(rows, (BATCH,)) for rows in ROWS.values())
    lengths = torch.ones(len(ROWS) * BATCH, dtype=torch.int64)
    features = KeyedJaggedTensor(list(ROWS), torch.cat([users, items]), lengths=lengths)
    return features.to(device), (users % 7 + items % 5 > 4).float().to(device)


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    torch.get_device_module(device).set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)

    fused_params = {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1}
    sharders = [EmbeddingBagCollectionSharder(fused_params=fused_params)]
    planner = EmbeddingShardingPlanner(
        Topology(dist.get_world_size(), device.type),
        # Left to itself, the planner would copy tables this small to every rank.
        constraints={name: ParameterConstraints(sharding_types=["table_wise"]) for name in ROWS},
    )
    model = ClickModel()
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    sharded = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
    for module in local_modules(sharded):
        print(f"rank {rank} trains {module.table_names} with {module.fused.rule.name}", flush=True)

    dense = torch.optim.Adam(model.head.parameters(), lr=0.02)
    for step in range(STEPS + 1):
        features, clicks = draw_batch(device)
        loss = nn.functional.binary_cross_entropy_with_logits(sharded(features), clicks)
        loss.backward()  # the tables are updated here
        dense.step()
        dense.zero_grad()
        if rank == 0 and step % 25 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    dist.barrier()  # or a rank could leave while another still exchanges gradients with it
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
