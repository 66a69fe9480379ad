"""Wrote each release's folder. From the repository's root, with the release checked out in RELEASE:

    PYTHONPATH=$RELEASE/src:. python tests/released/write.py

The files stand for what users have on disk, so no later code may write them again.
"""

import re
import shutil
import tempfile
import tomllib
from pathlib import Path

import torch

import kernelgen
from kernelgen import delta_rule, sampling
from tests.released import recipes
from tests.released.recipes import AFTER_OPENING, BEFORE_SAVING, RECIPES, eighths, observe, train
from tests.virtual.rig import Server

RELEASE = Path(kernelgen.__file__).parents[2]
VERSION = tomllib.loads((RELEASE / "pyproject.toml").read_text())["project"]["version"]
HERE = Path(__file__).parent / VERSION


def folder(name):
    (HERE / name).mkdir(parents=True, exist_ok=True)
    return HERE / name


def trained(recipe):
    torch.manual_seed(2020)
    module = recipe.module()
    if recipe.fill:
        recipe.fill(module)
    optimizer = recipe.optimizer(module)
    train(module, optimizer, BEFORE_SAVING)
    return module, optimizer


def history(module, optimizer):
    opened = observe(module, optimizer)
    train(module, optimizer, AFTER_OPENING)
    return {"opened": opened, "continued": observe(module, optimizer)}


def write_module(name, recipe):
    module, optimizer = trained(recipe)
    checkpoint = {"module": module.state_dict()}
    if optimizer is not None:
        checkpoint["optimizer"] = optimizer.state_dict()
        torch.save((module, optimizer), folder(name) / "together.pt")
    torch.save(checkpoint, folder(name) / "state_dicts.pt")
    torch.save(module, folder(name) / "module.pt")
    torch.save(history(module, optimizer), folder(name) / "expected.pt")


def trained_store(backend, **place):
    return trained(recipes.Recipe(lambda: recipes.stored(backend, **place), recipes.adagrad))


def write_stores(scratch):
    """Every tier trains to the same bits, so one history serves them all."""
    for backend in ("dram", "dram_ssd"):
        trained_store(backend, path=scratch / backend)[0].close()
        for log in (scratch / backend).rglob("LOG*"):
            log.unlink()
        shutil.make_archive(folder("stores") / backend, "zip", scratch / backend)
    with Server(scratch / "redis") as server, server.client() as client:
        trained_store("ps", url=server.url())[0].close()
        dumps = {key.hex(): client.dump(key).hex() for key in sorted(client.keys())}
        torch.save(dumps, folder("stores") / "server.pt")
    bags, optimizer = trained_store("dram")
    bags.snapshot(folder("stores") / "snapshot.zip")
    torch.save(history(bags, optimizer), folder("stores") / "expected.pt")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def prefill(q, k, v):
    return delta_rule.chunk_gated_delta_rule(q, k, v, None, None)[0]


def decode(q, k, v, pool):
    return delta_rule.fused_recurrent_gated_delta_rule_update(q, k, v, None, None, pool), pool


def vectors(seed, tokens):
    return tuple(eighths(seed + each, 1, tokens, 1, 16) / 4 for each in range(3))


def decoding_inputs(seed):
    return *vectors(seed, 1), eighths(seed, 1, 1, 16, 16)


def write_program(name, module, inputs, strict=False):
    program = torch.export.export(module, inputs(0), strict=strict)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    torch.export.save(program, folder("programs") / f"{name}.pt2")
    with torch.no_grad():
        expected = {"inputs": inputs(1), "results": module(*inputs(1))}
    torch.save(expected, folder("programs") / f"{name}.pt")


def write_programs():
    """0.2.0 cannot export its dense adapter, or load a quantized or sampling program afresh."""
    for name in ("plain", "adam", "fbgemm_training"):
        write_program(name, trained(RECIPES[name])[0], recipes.batch)
    write_program("prefill", Function(prefill), lambda seed: vectors(seed, 2), strict=True)
    write_program("decode", Function(decode), decoding_inputs, strict=True)


def draws(logits):
    """Greedy, so that any sampler gives these tokens."""
    return sampling.sample(logits, temperature=0.0, seed=1), sampling.top_k_mask_logits(logits, 3)


def write_newer_programs():
    for name in ("quantized", "fbgemm_inference", "fbgemm_dense"):
        write_program(name, trained(RECIPES[name])[0], recipes.batch)
    write_program("draws", Function(draws), lambda seed: (eighths(seed, 3, 20),))


def write_manual():
    """The architecture page is left out: its blocks are files that extend the generator."""
    for page in [RELEASE / "README.md", *(RELEASE / "docs").glob("*.md")]:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
        if blocks and page.stem != "architecture":
            (folder("manual") / f"{page.stem}.txt").write_text("\n".join(blocks))


if __name__ == "__main__":
    for name, recipe in RECIPES.items():
        write_module(name, recipe)
    if VERSION != "0.3.0":  # which wrote stores and snapshots as 0.2.0 did
        with tempfile.TemporaryDirectory() as scratch:
            write_stores(Path(scratch))
    if VERSION == "0.2.0":
        write_programs()
        write_manual()
    else:
        write_newer_programs()
