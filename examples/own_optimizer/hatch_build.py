"""Runs kernelgen's build step on this project's spec whenever a wheel is made."""

import subprocess
import sys
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUILD = "build --spec rowwise_lion/rule.py --weights-dtype fp32 --out rowwise_lion/generated"


class KernelBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        command = [sys.executable, "-m", "kernelgen", *BUILD.split()]
        subprocess.run(command, cwd=self.root, check=True)
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
