"""Has moved to `kernelgen.testing.interpreter`."""

import sys

from kernelgen.testing import interpreter

sys.modules[__name__] = interpreter
