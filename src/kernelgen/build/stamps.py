"""A stamp shows that a built variant is what the generator would render, without rendering it."""

import hashlib
import os
from functools import cache
from pathlib import Path

from kernelgen.build.unit import digest, with_headers
from kernelgen.genscript.backends import Backend
from kernelgen.genscript.variant import Variant

_PACKAGE = Path(__file__).parent.parent


def write_stamp(variant: Variant, backend: Backend, folder: Path) -> None:
    """A user's spec gets none, since its code can change while the generator's does not."""
    if variant.is_built_in:
        path = _stamp_path(variant, backend, folder)
        path.write_text(_stamp(variant, backend, path.parent))


def is_stamped(variant: Variant, backend: Backend, folder: Path) -> bool:
    path = _stamp_path(variant, backend, folder)
    try:
        return path.read_text() == _stamp(variant, backend, path.parent)
    except (OSError, UnicodeError):
        return False


def _stamp_path(variant: Variant, backend: Backend, folder: Path) -> Path:
    return folder / variant.folder(backend) / f"{variant.name}.stamp"


def _stamp(variant: Variant, backend: Backend, home: Path) -> str:
    choices = variant.origin, variant.spec_hash, variant.source_template(backend)
    binding = (home / f"{variant.name}.py").read_text(encoding="utf-8")
    sources = with_headers(home / variant.source_name(backend))
    return digest(generator_digest(), choices, binding, sources)


@cache
def generator_digest() -> str:
    """Changes with any spec or template. A process keeps the first that it takes."""
    summary = hashlib.sha256()
    for top in ("genscript", "templates"):
        for folder, _, names in sorted(os.walk(_PACKAGE / top)):
            for name in sorted(names) if not folder.endswith("__pycache__") else ():
                summary.update(name.encode() + Path(folder, name).read_bytes())
    return summary.hexdigest()
