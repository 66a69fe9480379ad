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
{% for variant, (path, launchers) in rendered.items() %}
#include "{{ path }}"
{% for launcher in launchers %}
extern "C" int {{ caller_of(variant, launcher) }}(const int64_t* values, void* workspace, int cores,
                                                  size_t* bytes) {
  using namespace kernelgen::{{ variant.operator }}::{{ variant.name }}
                  {{- "::" ~ launcher.name if launcher.name }};
  Args args;
  {% for name in names(launcher) %}
  args.{{ name }} = (decltype(args.{{ name }}))values[{{ loop.index0 }}];
  {% endfor %}
  Kernels kernels;
  {% for name in launcher.handles.values() %}
  kernels.{{ name }} = (aclrtFuncHandle){{ first_kernel + loop.index0 }};
  {% endfor %}
  *bytes = workspace_bytes(args, cores);
  return launch(kernels, args, workspace, cores, (aclrtStream){{ stream }});
}
{% endfor %}
{% endfor %}
""")


class Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("target", "source", "kernel", "programs")),
        *((name, ctypes.c_int64) for name in ("stream", "dynamic_buffer", "size")),
        ("block", ctypes.c_uint8 * 1024),
    )


def names(launcher):
    """The fields of its `Args`."""
    strided = [each for each in launcher.tensors if each.strided]
    return [
        *(each.name for each in (*launcher.tensors, *launcher.entry.scalars)),
        *(f"{each.name}_stride{axis}" for each in strided for axis in range(len(each.shape))),
        *launcher.sizes,
        *["cube_cores"] * launcher.uses_cube_cores,
    ]


def caller_of(variant, launcher):
    return f"call_{variant.operator}_{variant.name}_{launcher.name}"


class Recorder:
    def __init__(self, rendered, folder):
        """`rendered` maps each variant to its C++ file and its launchers."""
        toolkit.require(toolkit.HEADERS)
        source, library = folder / "callers.cpp", folder / "callers.so"
        helpers = {"names": names, "caller_of": caller_of}
        source.write_text(
            _CALLERS.render(rendered=rendered, first_kernel=FIRST_KERNEL, stream=STREAM, **helpers)
        )
        flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-Wl,-z,defs"]
        command = ["g++", *flags, "-isystem", toolkit.HEADERS, source, RUNTIME, "-o", library]
        subprocess.run(command, check=True)
        self.library = ctypes.CDLL(str(library))
        self.library.call_at.restype = ctypes.POINTER(Call)
        self.launch_status = ctypes.c_int.in_dll(self.library, "launch_status")
        self.workspace_bytes = ctypes.c_size_t()

    def launch(self, variant, launcher, values, cores, workspace=WORKSPACE):
        """The launcher's status, and what it enqueued."""
        self.library.forget_calls()
        fields = [values[name] for name in names(launcher)]
        status = self.library[caller_of(variant, launcher)](
            (ctypes.c_int64 * len(fields))(*fields),
            ctypes.c_void_p(workspace),
            cores,
            ctypes.byref(self.workspace_bytes),
        )
        calls = (self.library.call_at(index)[0] for index in range(self.library.call_count()))
        return status, [Call.from_buffer_copy(call) for call in calls]
