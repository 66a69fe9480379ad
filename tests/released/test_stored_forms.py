"""Whatever a release stored still opens, and goes on to the bits that it reached on a CPU."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.contracts.comparing import assert_same_bits
from tests.processes import ROOT, run_python
from tests.released.recipes import AFTER_OPENING, RECIPES, adagrad, observe, stored, train
from tests.virtual.rig import Server

RELEASE = Path(__file__).parent / "0.2.0"
STORES = [RELEASE.with_name(version) / "stores" for version in ("0.2.0", "0.4.0")]
MODULES = [
    RELEASE.with_name(version) / name for version in ("0.2.0", "0.3.0", "0.4.0") for name in RECIPES
]


def in_each(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda at: f"{at.parent.name}-{at.name}")


def load(folder, name, weights_only=True):
    return torch.load(folder / f"{name}.pt", weights_only=weights_only)


def assert_goes_on_as_released(folder, module, optimizer):
    expected = load(folder, "expected")
    assert_same_bits(observe(module, optimizer), expected["opened"])
    train(module, optimizer, AFTER_OPENING)
    assert_same_bits(observe(module, optimizer), expected["continued"])


def resumed_optimizer(folder, module):
    optimizer = RECIPES[folder.name].optimizer(module)
    if optimizer is not None:
        optimizer.load_state_dict(load(folder, "state_dicts")["optimizer"])
    return optimizer


@in_each(MODULES)
def test_state_dicts(folder):
    module = RECIPES[folder.name].module()
    module.load_state_dict(load(folder, "state_dicts")["module"])
    assert_goes_on_as_released(folder, module, resumed_optimizer(folder, module))


@in_each(MODULES)
def test_a_module_keeps_the_keys_of_its_state_dict(folder):
    module, saved = RECIPES[folder.name].module(), load(folder, "state_dicts")["module"]
    module.load_state_dict(saved)
    assert list(module.state_dict()) == list(saved)


@in_each(MODULES)
def test_a_pickled_module(folder):
    module = load(folder, "module", weights_only=False)
    assert type(module) is type(RECIPES[folder.name].module())
    assert_goes_on_as_released(folder, module, resumed_optimizer(folder, module))


@in_each([each for each in MODULES if (each / "together.pt").exists()])
def test_a_module_pickled_with_its_optimizer(folder):
    assert_goes_on_as_released(folder, *load(folder, "together", weights_only=False))


def assert_store_goes_on(folder, backend, **place):
    """What is committed over the old store must open too."""
    bags = stored(backend, **place)
    assert_goes_on_as_released(folder, bags, adagrad(bags))
    bags.close()
    bags = stored(backend, **place)
    assert_same_bits(observe(bags, adagrad(bags)), load(folder, "expected")["continued"])
    bags.close(commit=False)


@pytest.mark.parametrize(
    ("writer", "reader"), [("dram", "dram"), ("dram_ssd", "dram_ssd"), ("dram_ssd", "ssd")]
)
@in_each(STORES)
def test_a_store_in_a_folder(folder, writer, reader, tmp_path):
    pytest.importorskip("rocksdict")
    shutil.unpack_archive(folder / f"{writer}.zip", tmp_path)
    assert_store_goes_on(folder, reader, path=tmp_path)


@pytest.mark.libraries
@in_each(STORES)
def test_a_store_on_a_server(folder, tmp_path):
    with Server(tmp_path, kind="redis") as server, server.client() as client:
        for key, dump in load(folder, "server").items():
            client.restore(bytes.fromhex(key), 0, bytes.fromhex(dump))
        with stored("ps", url=server.url(), read_only=True) as reader:
            ids = reader.virtual_table("user").export().ids
        assert_same_bits(ids, load(folder, "expected")["opened"]["user ids"])
        assert_store_goes_on(folder, "ps", url=server.url())


@in_each(STORES)
def test_a_snapshot(folder):
    bags = stored("dram")
    optimizer = adagrad(bags)
    bags.restore(folder / "snapshot.zip")
    assert_goes_on_as_released(folder, bags, optimizer)


NEWER_PROGRAMS = ["fbgemm_dense", "quantized", "fbgemm_inference", "draws"]
RUN_PROGRAMS = """
import sys, torch
from tests.contracts.comparing import assert_same_bits
from kernelgen import {}

for path in sys.argv[1:]:
    expected = torch.load(path + ".pt")
    found = torch.export.load(path + ".pt2").module()(*expected["inputs"])
    assert_same_bits(found, expected["results"])
"""


@pytest.mark.parametrize(
    ("release", "imported", "names"),
    [
        ("0.2.0", "EmbeddingBags", ["plain", "adam", "fbgemm_training"]),
        ("0.2.0", "delta_rule", ["prefill", "decode"]),
        ("0.3.0", "EmbeddingBags, quantized, sampling", NEWER_PROGRAMS),
        ("0.4.0", "shipping", NEWER_PROGRAMS),
    ],
    ids=["embeddings", "delta_rule", "0.3.0", "0.4.0"],
)
def test_exported_programs(release, imported, names):
    """A new process shows that the one import is enough to register the operators."""
    paths = [RELEASE.parent / release / "programs" / name for name in names]
    run_python("-c", RUN_PROGRAMS.format(imported), *paths, PYTHONPATH=f"{ROOT / 'src'}:{ROOT}")
