"""Tests an operator on every backend, with no accelerator. See docs/testing.md."""

from kernelgen.testing.checking import check
from kernelgen.testing.report import CheckFailed, Outcome, Report, Status

__all__ = ["CheckFailed", "Outcome", "Report", "Status", "check"]
