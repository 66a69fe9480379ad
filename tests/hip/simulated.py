"""The emulator as a `device`, at each wave width.

A test's name picks its thread order, so that the suite covers all of them at the price of one.
KERNELGEN_TEST_ORDER=forward, reversed or seeded gives every test the same.
"""

import os
import zlib
from functools import partial

from tests.hip.emulation import ORDERS, WIDTHS, emulated


def emulated_for_this_test(lanes):
    seed = zlib.crc32(os.environ["PYTEST_CURRENT_TEST"].encode())
    order = os.environ.get("KERNELGEN_TEST_ORDER") or ORDERS[seed % len(ORDERS)]
    return emulated(lanes, order, seed)


DEVICES = {f"hip{lanes}": partial(emulated_for_this_test, lanes) for lanes in WIDTHS}
