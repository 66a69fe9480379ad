"""Has moved to `kernelgen.testing.emulation`."""

from kernelgen.testing.emulation import *  # noqa: F403
