"""How a kernel reports bad data without making the host wait."""

import struct
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Self

from kernelgen.genscript.arguments import Access, Record, Tensor
from kernelgen.genscript.dtypes import INT64

FAULT = Record(
    "Fault",
    "The first fault that a kernel found. While `code` is set, kernels change no stored data.",
    ("code", "call", "subject", "position", "value", "skipped", "mailbox"),
    {
        "code": "0 until there is a fault. Set it to 0 again to go on",
        "call": "the `call` argument of the function that found it, if that has one",
        "subject": "a table's index, or the count that `value` does not fit",
        "position": "of the bad value, in its array",
        "skipped": "counts the bad ids that `skip_bad_ids` passed over",
        "mailbox": "0, or the address of an int64 that gets a copy of `code`",
    },
)

FAULT_ARGUMENT = Tensor("fault", INT64, (len(FAULT.fields),), Access.MUTATE, record=FAULT)


class FaultCodes(IntEnum):
    """The base of an operator's list of faults. Each member is `code, exception type, message`.

    A message is a format string over the fields of `FAULT`, and whatever the host knows besides.
    `real` is the fp32 whose bits `value` holds.
    """

    error: type[Exception]
    message: str

    def __new__(cls, code: int, error: type[Exception], message: str) -> Self:
        member = int.__new__(cls, code)
        member._value_, member.error, member.message = code, error, message
        return member

    @property
    def wording(self) -> str:
        """The format string. Native operators spell it too, so a subclass overrides this alone."""
        return self.message

    def describe(self, fields: Mapping[str, Any]) -> str:
        (real,) = struct.unpack("f", struct.pack("I", fields["value"] % 2**32))
        return self.wording.format(**fields, real=real)
