"""The `kernelgen` command."""

import json
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import click

from kernelgen import reports
from kernelgen.build import GENERATED, package
from kernelgen.build.request import Request, folded
from kernelgen.build.spec_modules import module_or_path
from kernelgen.genscript.ascend.chips import MODES
from kernelgen.genscript.backends import BACKENDS
from kernelgen.genscript.dtypes import FLOATS, FP8
from kernelgen.genscript.errors import KernelgenError
from kernelgen.genscript.operators import operator_names
from kernelgen.genscript.optimizers import BUILT_IN

Command = Callable[..., None]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (KernelgenError, OSError) as error:
            raise click.ClickException(str(error)) from None


class _Name(click.Choice):  # type: ignore[type-arg]
    """A choice in any letter case, with or without its dashes and underscores."""

    def __init__(self, names: Iterable[str], **aliases: str) -> None:
        super().__init__(list(names))
        self.names = {folded(name): name for name in self.choices} | aliases

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(self.names.get(folded(value), value), param, ctx)


class _Path(click.Path):
    """A shell leaves the `~` of `--out=~/kernels` alone, and makes an unset variable empty."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("the path is empty", param, ctx)
        return Path(os.fsdecode(super().convert(os.path.expanduser(value), param, ctx)))


class _Spec(_Path):
    """A path, or a module's name."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        source = module_or_path(str(value), Path())
        return source if isinstance(source, str) else super().convert(value, param, ctx)


def _names(
    flag: str, name: str, names: _Name | Iterable[str], text: str = ""
) -> Callable[[Command], Command]:
    """An option that can be repeated, or given a list with commas.

    A `_Name` has all that it may be. Other `names` are only what the shell offers.
    """
    offered = list(names.choices if isinstance(names, _Name) else names)

    def split(ctx: click.Context, param: click.Parameter, values: Iterable[str]) -> list[str]:
        typed = [each.strip() for value in values for each in re.split("[,;]", value)]
        return (
            [names.convert(each, param, ctx) for each in typed]
            if isinstance(names, _Name)
            else typed
        )

    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
        earlier, comma, last = typed.rpartition(",")
        return [earlier + comma + each for each in offered if folded(each).startswith(folded(last))]

    return click.option(
        flag,
        name,
        metavar="NAME,...",
        multiple=True,
        callback=split,
        shell_complete=complete,
        help=text or f"Any of {', '.join(offered)}. Default: all.",
    )


_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")

_spec_option = click.option(
    "--spec",
    "spec_files",
    type=_Spec(exists=True),
    metavar="MODULE|FILE",
    multiple=True,
    help="A module, package or file with your own specs, used in place of the built-in ones.",
)


def _request_options(command: Command) -> Command:
    by_torch_name = {dtype.torch_name: str(dtype) for dtype in (*FLOATS, FP8)}
    dtypes = _Name(by_torch_name.values(), **by_torch_name)
    archs = [
        name for backend in BACKENDS.values() for name in (*backend.targets, backend.arch_example)
    ]
    options = (
        _names("--backend", "backends", _Name(BACKENDS)),
        _names(
            "--operator",
            "operators",
            operator_names(),
            f"Any of {', '.join(operator_names())}, or one of your own. Default: all.",
        ),
        _spec_option,
        _names(
            "--optimizer",
            "optimizers",
            [each.name for each in BUILT_IN],
            "Any of those that `list` shows. Default: all.",
        ),
        _names(
            "--weights-dtype",
            "weights_dtypes",
            dtypes,
            "Any of fp32, fp16 and bf16, which are the default, and fp8 for embedding tables.",
        ),
        click.option(
            "--variant",
            "selectors",
            metavar="VARIANT",
            multiple=True,
            help="One variant, such as embedding.update_adam_fp16, or as an error spelled it.",
        ),
        _names(
            "--arch",
            "archs",
            dict.fromkeys(archs),
            "The targets to compile for, such as sm_90, gfx942 or avx2; or an Ascend chip such as "
            "Ascend910B4, to add C++ launchers for.",
        ),
        click.option(
            "--launch-mode",
            type=_Name(MODES),
            help="How those launchers start kernels. Default: simd.",
        ),
        _names("--without", "without", (), "Optional tensors that those launchers leave out."),
        click.option(
            "--out",
            type=_Path(file_okay=False),
            default=GENERATED,
            help="Default: the kernelgen.generated package.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kernelgen")
def main() -> None:
    """Generate PyTorch kernels for CPU, CUDA, HIP and Ascend from one spec."""


@main.command()
@_request_options
@click.option("--check", is_flag=True, help="Write nothing; exit 1 if the folder is stale.")
def render(out: Path, check: bool, **request: Any) -> None:
    """Write kernel sources, C headers, a CMake file and Python bindings."""
    if not check:
        package.render(Request(**request), out, click.echo)
    elif stale := package.find_stale(Request(**request), out):
        raise click.ClickException("\n  ".join([f"{len(stale)} files in {out} are stale:", *stale]))
    else:
        click.echo(f"{out} is up to date")


@main.command()
@_request_options
def build(out: Path, **request: Any) -> None:
    """Render, compile and verify the common or named variants."""
    package.build(Request(**request), out, click.echo, partial(click.echo, err=True))


@main.command("list")
@_spec_option
@_json_option
def list_specs(spec_files: tuple[Path | str, ...], as_json: bool) -> None:
    """Show the operators, the optimizers with their derived types, and your own specs."""
    report = reports.specs(Request(spec_files=spec_files))
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(reports.specs_text(report)))


@main.command()
@_names("--backend", "backends", _Name(BACKENDS), "Exit 1 if any of these is off.")
@_json_option
def doctor(backends: list[str], as_json: bool) -> None:
    """Show the toolchains, the cache, and why a backend is off."""
    report = reports.machine()
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(reports.machine_text(report)))
    required = (backend.name for backend in Request(backends=backends).required_backends())
    if off := [name for name in required if not report["backends"][name]["on"]]:
        raise click.ClickException(f"{' and '.join(off)} {'are' if off[1:] else 'is'} off")
