"""Ascend kernels with matrix products lower to two objects, which a stand-in has to link."""

import os
import shutil
from pathlib import Path

from tests.ascend.lowering import FAKE_TOOLKIT


def use_joining_linker(folder):
    """Call this in the lowering worker."""
    toolkit = shutil.copytree(FAKE_TOOLKIT, folder, dirs_exist_ok=True)
    shutil.copy(Path(__file__).with_name("stand_in") / "ld.lld", toolkit)
    os.environ.update(BISHENG_INSTALL_PATH=str(toolkit), PATH=f"{toolkit}:{os.environ['PATH']}")
