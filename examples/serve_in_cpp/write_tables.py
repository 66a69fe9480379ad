"""Trains a table to count, so that the row of id n gives token n + 1, and writes it to a file."""

import sys

import torch

from kernelgen import EmbeddingBags, VirtualTable, optim
from kernelgen.quantized import quantize

VOCABULARY = 32

bags = EmbeddingBags([VirtualTable(VOCABULARY, "previous", seed=0)])
optimizer = optim.RowwiseAdagrad(bags, lr=2.0)
ids = torch.arange(VOCABULARY)
for _ in range(30):
    logits = bags(ids, torch.arange(VOCABULARY + 1))
    torch.nn.functional.cross_entropy(logits, (ids + 1) % VOCABULARY).backward()
    optimizer.step()
    optimizer.zero_grad()
quantize(bags, "int8", path=sys.argv[1])
