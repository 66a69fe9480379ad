"""Learns which token comes before each, with all three of the package's operators."""

import sys

import torch
from tiny_ops import Signum, shift, unit_norm

device = sys.argv[1] if sys.argv[1:] else "cpu"
torch.manual_seed(0)
vectors = torch.nn.Embedding(16, 32, device=device)
head = torch.nn.Linear(32, 16, device=device)
gain = torch.nn.Parameter(torch.ones(32, device=device))
optimizer = Signum([*vectors.parameters(), *head.parameters(), gain], lr=0.02)

for step in range(201):
    tokens = torch.randint(16, (32, 9), device=device)
    logits = head(unit_norm(shift(vectors(tokens), 0.75), gain))
    loss = torch.nn.functional.cross_entropy(logits[:, 1:].mT, tokens[:, :-1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
