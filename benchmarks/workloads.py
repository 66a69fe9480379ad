"""The embedding workloads.

The DLRM rows take their table sizes and bag lengths from MLPerf's DLRM-DCNv2, with tables capped at
ten million rows, and criteo-kaggle takes its sizes from the Criteo Kaggle data. Ids are synthetic.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernelgen import Table

KAGGLE_ROWS = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
DLRM_ROWS = (
    *(10**7, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 10**7, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 10**7, 10**7, 10**7, 590152, 12973, 108, 36),
)
DLRM_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


def draw_ids(count: int, rows: int, skew: float, generator: torch.Generator) -> Tensor:
    """Ids whose ranks follow a power law of exponent `skew`, scattered over the table."""
    device, exponent = generator.device, 1 - skew
    uniform = torch.rand(count, generator=generator, device=device, dtype=torch.float64)
    ranks = (1 + uniform * ((rows + 1) ** exponent - 1)) ** (1 / exponent) - 1
    return ranks.long().clamp(0, rows - 1) * 2654435761 % rows


@dataclass(frozen=True)
class Workload:
    rows: tuple[int, ...]
    dim: int
    batch: int
    bag_lengths: tuple[int, ...]
    skew: float  # 0 is uniform
    dtype: torch.dtype = torch.float32

    @property
    def tables(self) -> list[Table]:
        return [Table(rows, self.dim, dtype=self.dtype) for rows in self.rows]

    def on(self, device: torch.device) -> "Workload":
        """A CPU takes at most 64 tables of 250,000 rows, and a batch of 2,048."""
        if device.type != "cpu":
            return self
        rows = tuple(min(count, 250_000) for count in self.rows[:64])
        batch = min(self.batch, 2048)
        return replace(self, rows=rows, batch=batch, bag_lengths=self.bag_lengths[:64])

    def sample(self, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """One batch's indices and offsets."""
        generator = torch.Generator(device).manual_seed(seed)
        ids = [
            draw_ids(self.batch * length, rows, self.skew, generator)
            for rows, length in zip(self.rows, self.bag_lengths, strict=True)
        ]
        lengths = torch.tensor(self.bag_lengths, device=device).repeat_interleave(self.batch)
        return torch.cat(ids), torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


WORKLOADS = {
    "tiny": Workload((10_000,) * 4, 64, 256, (5,) * 4, 1.05),
    "criteo-kaggle": Workload(KAGGLE_ROWS, 16, 8192, (1,) * 26, 1.05),
    "many-tables": Workload((100_000,) * 256, 64, 2048, (10,) * 256, 1.05),
    "dlrm-dcnv2": Workload(DLRM_ROWS, 128, 8192, DLRM_BAGS, 1.05),
    "dlrm-onehot": Workload(DLRM_ROWS, 128, 32768, (1,) * 26, 1.05),
    "wide-uniform": Workload((10**6,) * 16, 128, 8192, (32,) * 16, 0),
    "wide-skewed": Workload((10**6,) * 16, 128, 8192, (32,) * 16, 1.15),
    "narrow": Workload((2 * 10**6,) * 32, 16, 8192, (20,) * 32, 1.05),
    "half-256": Workload((10**6,) * 16, 256, 4096, (32,) * 16, 1.05, torch.float16),
}
