"""The `kernelgen` command."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum
from pathlib import Path
from typing import Any

import click

from kernelgen.build import GENERATED, package
from kernelgen.build.cache import cache_folder
from kernelgen.build.request import Request, folded
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript.ascend.chips import MODES
from kernelgen.genscript.backends import BACKENDS
from kernelgen.genscript.dtypes import FLOATS
from kernelgen.genscript.errors import KernelgenError
from kernelgen.genscript.operators import find_operator, operator_names
from kernelgen.runtime.gate import require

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


def _names(flag: str, name: str, kind: _Name | None) -> Callable[[Command], Command]:
    """An option that can be repeated, or given a list with commas."""

    def split(ctx: click.Context, param: click.Parameter, values: Iterable[str]) -> list[str]:
        names = [each for value in values for each in value.split(",")]
        return [kind.convert(each, param, ctx) for each in names] if kind else names

    text = f"Any of {', '.join(kind.choices) if kind else 'those that `list` shows'}. Default: all."
    return click.option(flag, name, metavar="NAME,...", multiple=True, callback=split, help=text)


_spec_option = click.option(
    "--spec",
    "spec_files",
    type=_Path(exists=True, dir_okay=False),
    multiple=True,
    help="A Python file of your own optimizer specs, used in place of the built-in ones.",
)


def _request_options(command: Command) -> Command:
    dtypes = _Name(map(str, FLOATS), **{dtype.torch_name: str(dtype) for dtype in FLOATS})
    options = (
        _names("--backend", "backends", _Name(BACKENDS)),
        _names("--operator", "operators", _Name(operator_names())),
        _spec_option,
        _names("--optimizer", "optimizers", None),
        _names("--weights-dtype", "weights_dtypes", dtypes),
        click.option(
            "--arch",
            help="An Ascend chip such as Ascend910B4, to add C++ launchers for; or the one target "
            "to compile for, such as gfx942, sm_90 or avx2.",
        ),
        click.option(
            "--launch-mode",
            type=_Name(MODES),
            help="How those launchers start kernels. Default: simd.",
        ),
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
    """Write kernel sources and Python bindings."""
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
    package.build(Request(**request), out, click.echo)


@main.command("list")
@_spec_option
def list_specs(spec_files: tuple[Path, ...]) -> None:
    """Show the operators, and the optimizers with their derived types."""
    click.echo("Operators")
    for operator in map(find_operator, operator_names()):
        click.echo(f"  {operator.name}: {operator.doc}")
    click.echo("\nOptimizers")
    for optimizer in Request(spec_files=spec_files).chosen_optimizers():
        fields = [f"{each.name}={each.default}" for each in optimizer.hyper_parameters]
        for switch in optimizer.switches:
            value = switch.value
            typed = value.name.lower() if isinstance(value, Enum) else value
            fields.append(f"{switch.name}={typed!r}")
        click.echo(f"  {optimizer.name}({', '.join(fields)})")
        for state in optimizer.states:
            types = ", ".join(f"{state.dtype(table)} for {table}" for table in FLOATS)
            click.echo(f"    {state.name}: per {state.rank.name.lower()}; {types} tables")


@main.command()
def doctor() -> None:
    """Show the toolchains, the cache, and why a backend is off."""
    try:
        import torch
    except ImportError:
        click.echo("torch: not installed; rendering and building still work")
    else:
        click.echo(f"torch: {torch.__version__}, {torch.cuda.device_count()} GPUs")
    cached = len(list(cache_folder().glob("libraries/*.so")))
    click.echo(f"cache: {cache_folder()} ({cached} libraries)")
    for name in TOOLCHAINS:
        try:
            click.echo("\n  ".join([f"{name}: {_toolchain_found(name)}", *_operator_states(name)]))
        except KernelgenError as error:  # a bad variable, which does not concern other backends
            click.echo(f"{name}: off: {error}")


def _toolchain_found(backend: str) -> str:
    toolchain = TOOLCHAINS[backend]
    otherwise = "Triton-Ascend" if toolchain.is_present() else "no compiler"
    found, version = " ".join(toolchain.compiler() or [otherwise]), toolchain.version()
    return f"{found}, {version[0]} (from {version[1]})" if version else found


def _operator_states(backend: str) -> list[str]:
    """Operators that are off for one reason share a line."""
    lines, reasons = [], defaultdict(list)
    for operator in operator_names():
        folder = GENERATED / backend / operator
        try:
            require(backend, operator, folder / "__init__.py")
        except KernelgenError as error:
            reasons[str(error)].append(operator)
        else:
            lines.append(f"{operator}: on, {len(list(folder.glob('*.so')))} prebuilt libraries")
    return lines + [f"{', '.join(names)}: off: {reason}" for reason, names in reasons.items()]
