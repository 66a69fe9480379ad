"""The language of optimizer specs. See docs/optimizers.md."""

from kernelgen.genscript.spec import *  # noqa: F403
