"""Reads TORCH_CUDA_ARCH_LIST, which says what torch's extensions are compiled for."""

import re

from kernelgen.genscript.backends import PORTABLE, Target, cuda_targets_for
from kernelgen.genscript.errors import KernelgenError

_FAMILIES = {
    "kepler": "3.5+ptx",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+ptx",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+ptx",
    "volta": "7.0+ptx",
    "volta+tegra": "7.2",
    "turing": "7.5+ptx",
    "ampere": "8.0 8.6+ptx",
    "ampere+tegra": "8.7",
    "ada": "8.9+ptx",
    "hopper": "9.0+ptx",
    "blackwell": "10.0 10.3 12.0 12.1+ptx",
    "blackwell+tegra": "11.0",
    "native": "",
}


def parse_arch_list(text: str) -> list[list[Target]]:
    """For each chip, the targets that it can run. `+PTX` asks to serve later chips too."""
    chips = []
    for word in re.findall(r"""[^\s,;"']+""", text):
        for each in _FAMILIES.get(word.lower(), word.lower()).split():
            if (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+ptx)?", each)) is None:
                raise KernelgenError(
                    f"TORCH_CUDA_ARCH_LIST has {word!r}; it takes entries like 8.6, 9.0+PTX or Ada"
                )
            chips.append(cuda_targets_for(int(match[1] + match[2])))
            if match[3]:
                chips.append([PORTABLE])
    return chips
