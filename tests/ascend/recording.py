"""Builds rendered launchers against the real `acl_rt.h` and a runtime that records their calls."""

import ctypes
import subprocess
from pathlib import Path

import jinja2

from tests.ascend import toolkit

RUNTIME = Path(__file__).with_name("recording_runtime.cpp")
STREAM, WORKSPACE, FIRST_KERNEL, SYNC_ADDRESS = 0x57, 0x7000, 0x900, 0xFF75

# Fills in `Args` by name, as a user would.
_CALLERS = jinja2.Template("""
{% for variant, path in launchers.items() %}
#include "{{ path }}"
extern "C" int call_{{ variant.name }}(const int64_t* values, void* workspace, int cores) {
  using namespace kernelgen::{{ variant.operator }}::{{ variant.name }};
  Args args;
  {% for name in names(variant) %}
  args.{{ name }} = (decltype(args.{{ name }}))values[{{ loop.index0 }}];
  {% endfor %}
  union { Kernels named; intptr_t handles[8]; } kernels;
  for (int at = 0; at < 8; ++at) kernels.handles[at] = {{ first_kernel }} + at;
  return launch(kernels.named, args, workspace, cores, (aclrtStream){{ stream }});
}
{% endfor %}
""")


class Call(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in ("kernel", "programs", "stream", "dynamic_buffer", "size")
        ),
        ("block", ctypes.c_uint8 * 1024),
    )


def names(variant):
    (entry,) = variant.entries
    return [*(each.name for each in entry.arguments), *entry.sizes]


class Recorder:
    def __init__(self, launchers, folder):
        """`launchers` maps each variant to its rendered C++ file."""
        toolkit.require(toolkit.HEADERS)
        source, library = folder / "callers.cpp", folder / "callers.so"
        source.write_text(
            _CALLERS.render(
                launchers=launchers, names=names, first_kernel=FIRST_KERNEL, stream=STREAM
            )
        )
        flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-Wl,-z,defs"]
        command = ["g++", *flags, "-isystem", toolkit.HEADERS, source, RUNTIME, "-o", library]
        subprocess.run(command, check=True)
        self.library = ctypes.CDLL(str(library))
        self.library.call_at.restype = ctypes.POINTER(Call)
        self.launch_status = ctypes.c_int.in_dll(self.library, "launch_status")
        self.zeroed = (ctypes.c_int64 * 3).in_dll(self.library, "zeroed")

    def launch(self, variant, values, cores, workspace=WORKSPACE):
        """The launcher's status, and the launches that it made."""
        self.library.forget_calls()
        array = (ctypes.c_int64 * len(names(variant)))(*(values[name] for name in names(variant)))
        status = self.library[f"call_{variant.name}"](array, ctypes.c_void_p(workspace), cores)
        calls = (self.library.call_at(index)[0] for index in range(self.library.call_count()))
        return status, [Call.from_buffer_copy(call) for call in calls]
