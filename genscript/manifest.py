"""kernelgen.json, which lists what a rendered folder holds and how to compile it."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from kernelgen.genscript.backends import Backend, Target
from kernelgen.genscript.errors import KernelgenError
from kernelgen.genscript.output import BANNER_START, is_generated

MANIFEST = "kernelgen.json"
FORMAT = 1


@dataclass(frozen=True)
class Listing:
    """One variant on one backend. Paths start at the rendered folder."""

    source: str
    files: Sequence[str]  # all of its own
    selector: str | None  # for `--variant`; None if it takes a user's spec
    header: str | None = None  # None if the source is Triton's
    targets: Sequence[str] | None = None  # the only ones that it serves; None for all
    includes: Sequence[str] = ()  # the headers that it shares with other variants
    includes_digest: str = ""  # of the text that those had when it was rendered
    launcher: dict[str, str] | None = None  # the `arch` and `mode` of its Ascend launcher


@dataclass
class Manifest:
    """Both mappings are by a backend's name. Variants are then by `<operator>.<variant>`."""

    variants: dict[str, dict[str, Listing]] = field(default_factory=dict)
    builds: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path, manifest = folder / MANIFEST, cls()
        if not is_generated(path):
            return manifest
        remedy = "Delete it, and render again"
        try:
            contents = json.loads(path.read_bytes())
            if contents["format"] > FORMAT:
                raise KernelgenError(f"{path} was written by a newer kernelgen. {remedy}")
            for backend, build in contents["backends"].items():
                listed = build.pop("variants").items()
                manifest.variants[backend] = {name: Listing(**each) for name, each in listed}
                manifest.builds[backend] = build
            for name in manifest.files:  # these may come to be deleted
                if name.startswith("/") or ".." in name.split("/"):
                    raise ValueError(f"{name} is outside its folder")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise KernelgenError(f"{path} is damaged: {error}. {remedy}") from None
        return manifest

    def add_backend(self, backend: Backend, named_targets: Iterable[Target]) -> None:
        """It has its usual targets, those of earlier renderings, and the named ones."""
        earlier = self.builds.get(backend.name, {}).get("targets", {})
        known = [backend.target_for(name.replace("_", "")) for name in earlier]
        targets = [*backend.targets.values(), *known, *named_targets]
        targets += [each for target in targets for each in target.includes]
        self.variants.setdefault(backend.name, {})
        self.builds[backend.name] = {
            "language": backend.language,
            "include_folder": f"{backend.name}/include",
            "compile_flags": backend.object_flags,
            "link_flags": backend.link_flags,
            "targets": {
                target.name: {
                    "flags": target.flags,
                    "includes": [each.name for each in target.includes],
                }
                for target in sorted(targets, key=lambda target: target.name)
                if backend.language
            },
        }

    @property
    def files(self) -> set[str]:
        listings = (each for listed in self.variants.values() for each in listed.values())
        return {name for each in listings for name in (*each.files, *each.includes)}

    def text(self) -> str:
        backends = {
            backend: self.builds[backend]
            | {"variants": {name: vars(listed[name]) for name in sorted(listed)}}
            for backend, listed in sorted(self.variants.items())
        }
        contents = {"banner": f"{BANNER_START} {__name__}", "format": FORMAT, "backends": backends}
        # The banner goes on the first line, as in every file.
        return "{" + json.dumps(contents, indent=1).lstrip("{\n ") + "\n"
