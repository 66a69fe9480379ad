"""Has moved to `kernelgen.testing.simulation`."""

from kernelgen.testing.simulation import *  # noqa: F403
