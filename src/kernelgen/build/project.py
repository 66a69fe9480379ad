"""Reads the build hook's table, from a project's pyproject.toml."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kernelgen.build.request import Request, backend_of, folded
from kernelgen.build.spec_modules import module_or_path
from kernelgen.genscript.backends import BACKENDS
from kernelgen.genscript.dtypes import FLOATS, DType
from kernelgen.genscript.errors import KernelgenError
from kernelgen.genscript.variant import Variant, packages_around

_TABLE = "[tool.hatch.build.targets.wheel.hooks.kernelgen]"
_KEYS = ("specs", "targets", "dtypes", "variants")
_HATCH_KEYS = (
    *("dependencies", "enable-by-default"),
    *("require-runtime-dependencies", "require-runtime-features"),
)


def requests_of(table: Mapping[str, object], root: Path) -> dict[Path, Request]:
    """By the folder of each of the project's packages that has specs."""
    if unknown := [key for key in table if key not in _KEYS + _HATCH_KEYS]:
        raise KernelgenError(f"{_TABLE} has no key {unknown[0]!r}; it has {', '.join(_KEYS)}")
    specs, targets, dtypes, selectors = (_strings(table, key) for key in _KEYS)
    if not specs:
        raise KernelgenError(f'{_TABLE} must name its modules, as in specs = ["my_package"]')
    if other := [each for each in dtypes if DType.parse(each) not in FLOATS]:
        raise KernelgenError(f"{_TABLE}: dtypes may be fp32, fp16 and bf16, not {other[0]!r}")
    request = Request(spec_files=[module_or_path(each, root) for each in specs])
    usual = replace(request, weights_dtypes=dtypes).variants().values()
    variants = [each for listed in usual for each in listed if not each.is_built_in]
    if selectors:
        named = replace(request, selectors=selectors).variants().values()
        variants += [each for listed in named for each in listed]
    packages: dict[Path, list[Variant]] = {}
    for variant in variants:
        packages.setdefault(_package_of(variant, root), []).append(variant)
    if not packages:
        raise KernelgenError(f"{_TABLE} leaves nothing to build: widen dtypes, or name variants")
    where = _for_targets(targets)
    return {package: replace(where, exactly=chosen) for package, chosen in packages.items()}


def _strings(table: Mapping[str, object], key: str) -> list[str]:
    value = table.get(key, [])
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
        raise KernelgenError(f"{_TABLE}: {key} must be a list of strings, got {value!r}")
    return [each.strip() for each in listed]


def _package_of(variant: Variant, root: Path) -> Path:
    name = f"{variant.operator}.{variant.name}"
    if variant.is_built_in:
        raise KernelgenError(f"{name} is kernelgen's own, so only its installation can hold it")
    packages = packages_around(variant.spec_file) if variant.spec_file else []
    if not packages or not packages[-1].is_relative_to(root):
        raise KernelgenError(
            f"{name} comes from {variant.spec_file or variant.origin}, which is in none of the "
            f"packages of {root}. Its folder needs an __init__.py"
        )
    return packages[-1]


def _for_targets(targets: Sequence[str]) -> Request:
    """A backend's name stands for its usual targets. KERNELGEN_BACKENDS leaves the others out."""
    owners = {each: BACKENDS.get(folded(each)) or backend_of(each) for each in targets}
    allowed = Request().required_backends() or BACKENDS.values()
    # Triton compiles at the first launch, so a wheel has nothing to hold for such a backend.
    kept = {each: owner for each, owner in owners.items() if owner in allowed and owner.language}
    archs = [each for each in kept if folded(each) not in BACKENDS]
    for name, owner in kept.items():
        if name not in archs and owner in map(kept.get, archs):
            raise KernelgenError(f"{_TABLE}: targets has both {name!r} and one of its targets")
    return Request(backends=[owner.name for owner in kept.values()], archs=archs)
