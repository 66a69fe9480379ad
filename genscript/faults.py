"""How a kernel reports bad data without making the host wait."""

from kernelgen.genscript.arguments import Access, Record, Tensor
from kernelgen.genscript.dtypes import INT64

FAULT = Record(
    "Fault",
    "The first fault that a kernel found. While `code` is set, kernels change no stored data.",
    # `mailbox` is the address of a word of host memory, set to 1 along with `code`.
    ("code", "call", "subject", "position", "value", "skipped", "mailbox"),
)

FAULT_ARGUMENT = Tensor("fault", INT64, (len(FAULT.fields),), Access.MUTATE, record=FAULT)
