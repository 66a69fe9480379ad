"""Errors that describe a user's mistake, so the command line prints them without a traceback."""


class KernelgenError(Exception):
    """Base of the errors whose message says all that a user needs."""


class SpecError(KernelgenError, ValueError):
    """A spec cannot be turned into a kernel."""


class TemplateError(KernelgenError):
    """A template cannot be rendered."""


class BuildError(KernelgenError, RuntimeError):
    """A library cannot be compiled, stored or loaded."""


class UnsupportedToolchain(KernelgenError, ImportError):
    """A backend's toolchain is missing, or its version is outside the supported range."""


class MissingToolchain(UnsupportedToolchain):
    """A backend has no toolchain here at all."""
