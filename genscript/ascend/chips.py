"""Ascend chips, and what each launch mode puts around a kernel's own arguments."""

import re
from dataclasses import dataclass

from kernelgen.genscript.errors import KernelgenError


@dataclass(frozen=True)
class Mode:
    name: str
    triton_name: str  # its `compile_mode`
    dynamic_buffer: int  # the bytes of unified buffer that a launch asks for
    is_simt_only: bool = False


SIMD = Mode("simd", "simd", 0)
MIXED = Mode("mixed", "simd_simt_template", 216 * 1024)
SIMT_ONLY = Mode("simt-only", "simt_only", 120 * 1024, is_simt_only=True)
MODES = {mode.name: mode for mode in (SIMD, MIXED, SIMT_ONLY)}


@dataclass(frozen=True)
class Family:
    pattern: str  # of its chips' names, after "Ascend"
    example: str  # which also stands for the family's bare name
    has_ffts: bool  # the hardware scheduler that synchronises cores
    modes: tuple[Mode, ...]


FAMILIES = {
    "910B": Family(r"910B\dC?([-_]1)?", "910B4", True, (SIMD,)),
    "910_93": Family(r"910_93\d\d", "910_9391", True, (SIMD,)),
    "950": Family(r"950(PR|DT)_95\w\w", "950PR_9579", False, (SIMD, MIXED, SIMT_ONLY)),
}


@dataclass(frozen=True)
class LaunchTarget:
    chip: str
    family: Family
    mode: Mode
    without: frozenset[str] = frozenset()  # the optional tensors that its callers leave out

    @classmethod
    def parse(cls, arch: str, mode: str | None = None, without: str = "") -> "LaunchTarget":
        """The inverse of `described`."""
        name = arch.strip().upper().removeprefix("ASCEND").strip()
        name = FAMILIES[name].example if name in FAMILIES else name
        family = next(
            (each for each in FAMILIES.values() if re.fullmatch(each.pattern, name)), None
        )
        if family is None:
            known = ", ".join(f"Ascend{each.example}" for each in FAMILIES.values())
            raise KernelgenError(f"there is no Ascend chip {arch!r}; they have names like {known}")
        if "PR_" in name:  # the compiler knows Ascend950PR_957b, but Ascend950DT_95A1
            name = name[:-1] + name[-1].lower()
        target = cls(f"Ascend{name}", family, MODES[mode or SIMD.name], frozenset(without.split()))
        if target.mode not in family.modes:
            modes = ", ".join(each.name for each in family.modes)
            raise KernelgenError(f"{target.chip} has no {mode} launch mode, only {modes}")
        return target

    @property
    def described(self) -> dict[str, str]:
        without = {"without": " ".join(sorted(self.without))} if self.without else {}
        return {"arch": self.chip, "mode": self.mode.name, **without}

    def object_name(self, variant: str, kernel: str) -> str:
        """It names the target, since a launcher for another would shift every argument."""
        return f"{variant}.{kernel}.{self.chip}.{self.mode.name}.o"

    @property
    def leading_pointers(self) -> list[str]:
        """A mixed kernel runs SIMT code too, but keeps the lock and the workspace."""
        if self.mode.is_simt_only:
            return []
        return ["ffts_addr"] * self.family.has_ffts + ["sync_block_lock", "workspace_addr"]

    @property
    def scratch_pointer(self) -> str:
        return "" if self.mode.is_simt_only else "workspace_addr"

    @property
    def trailing_pointers(self) -> list[str]:
        """Triton's own launcher always ends with the debug slot, so this one does."""
        return ["global_scratch", "profile_scratch"] * self.mode.is_simt_only + ["debug_buffer"]
