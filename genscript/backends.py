"""Backends as data: their templates, spellings, capabilities and targets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kernelgen.genscript.versions import Requirement

TRITON_TEMPLATES = "triton/{operator}/{template}.py.j2"


@dataclass(frozen=True)
class Target:
    """One instruction set that a library is compiled for."""

    name: str
    flags: tuple[str, ...] = ()
    cpu_features: frozenset[str] = frozenset()
    includes: tuple["Target", ...] = ()  # if it serves several chips, their own targets


@dataclass(frozen=True)
class Dialect:
    """How a GPU vendor spells what templates/simt/platform.h.j2 wraps."""

    header: str
    api: str  # the prefix of runtime names, as in cudaStream_t
    wave_lanes: str
    lane_mask: str
    shuffle: str
    shuffle_xor: str
    shuffle_up: str
    ballot: str
    agreement: str
    wave_sync: str
    add_and_release: str
    acquire: str
    population_count: str
    read_once: str
    write_once: str
    prefetch: str
    half_to_float: str
    float_to_half: str
    dynamic_shared: str
    launch_bounds: str
    allow_shared: str  # lets a kernel have more dynamic shared memory than the default
    most_threads: int  # that a launch can always have along its first axis
    old_driver_statuses: tuple[str, ...]  # they mean that the driver predates the compiler
    has_dependent_launch: bool  # a kernel may start while the one before it still runs
    array_registers: int  # the floats that a thread can keep in arrays without spilling


@dataclass(frozen=True)
class TritonTraits:
    """What Triton kernels may ask of a backend. The mappings are by an element's size in bytes."""

    platform: str  # names the files in templates/triton/platform that launch and report faults
    fp32_precision: str  # the `input_precision` of a product that is as good as one in fp32
    bf16_precision: str  # and of one whose result is rounded to bf16 anyway
    accumulator_elements: Mapping[int, int]  # the largest tile that a task keeps through a loop
    product_depth: Mapping[int, int]  # how much of the summed axis one product takes
    pipeline_stages: int  # how many turns of a loop can load ahead; 0 if there is no such option
    # On these major capabilities, Triton races in loops that carry a product through tensor memory.
    racy_generations: tuple[int, ...] = ()
    # On these, a chunk of the longest fp32 keys does not fit shared memory.
    cramped_generations: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Backend:
    """Code asks a backend what it can do, and never which one it is."""

    name: str
    device_type: str  # of the tensors that its kernels take
    template_pattern: str  # where a variant's template is, unless an `Implementation` says
    source_suffix: str | None  # of what its compiler takes; None if all its kernels are Triton
    arch_pattern: str  # what `--arch` may be, in lower case and without separators
    arch_example: str
    target_for: Callable[[str], Target]  # given a name that fits the pattern
    flags: tuple[str, ...] = ()  # from a source to a shared library
    link_flags: tuple[str, ...] = ()  # of a program that has its object files
    language: str | None = None  # of its sources, as CMake calls it
    targets: Mapping[str, Target] = field(default_factory=dict)  # built when no chip is known
    dialect: Dialect | None = None  # needed by templates/simt
    triton: TritonTraits | None = None  # needed by templates/triton
    has_launchers: bool = False  # a variant's `Pipeline` can be compiled ahead and started from C++
    is_asynchronous: bool = True  # a launch returns before its kernel has run
    requirement: Requirement | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def object_flags(self) -> list[str]:
        """From a source to an object file."""
        return [flag for flag in self.flags if flag not in ("-shared", "-frtlib-add-rpath")]


def _by_name(*targets: Target) -> dict[str, Target]:
    return {target.name: target for target in targets}


def _x86_target(name: str, features: str) -> Target:
    flags = tuple(f"-m{feature}" for feature in features.split())
    return Target(name, flags, frozenset(features.split()))


def cuda_target(capability: int) -> Target:
    arch = "90a" if capability == 90 else capability  # which adds Hopper's warp-group products
    return Target(f"sm_{capability}", (f"-gencode=arch=compute_{arch},code=sm_{arch}",))


# Its PTX is Hopper's. Older PTX would lack the wait that a kernel needs when it is launched early.
PORTABLE = Target(
    "portable",
    ("-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"),
    includes=(cuda_target(80), cuda_target(90)),
)


def cuda_targets_for(capability: int) -> list[Target]:
    """What a GPU can run, best first. It takes the code of earlier chips of its generation."""
    generation = range(capability // 10 * 10, capability)
    earlier = [each for each in (120, 100, 86, 80, 70) if each in generation]
    return [*map(cuda_target, (capability, *earlier)), *([PORTABLE] if capability >= 80 else [])]


def hip_target(arch: str) -> Target:
    # The host pass of the compiler cannot see the wave width, so each library is built for one.
    lanes = 64 if arch.startswith("gfx9") else 32
    return Target(arch, (f"--offload-arch={arch}", f"-DKERNELGEN_WAVE_LANES={lanes}"))


_CPU_TARGETS = _by_name(  # best first
    _x86_target("avx512", "avx2 fma f16c bmi2 avx512f avx512bw avx512dq avx512vl"),
    _x86_target("avx2", "avx2 fma f16c bmi2"),
    Target("generic"),
)

CPU = Backend(
    name="cpu",
    device_type="cpu",
    template_pattern="cpu/{operator}/{template}.cpp.j2",
    source_suffix=".cpp",
    arch_pattern="|".join(_CPU_TARGETS),
    arch_example="avx2",
    target_for=_CPU_TARGETS.__getitem__,
    flags=(
        *("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fopenmp"),
        *("-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast"),
    ),
    link_flags=("-fopenmp",),
    language="CXX",
    targets=_CPU_TARGETS,
    is_asynchronous=False,
)

CUDA = Backend(
    name="cuda",
    device_type="cuda",
    template_pattern="simt/{operator}/{template}.cu.j2",
    source_suffix=".cu",
    arch_pattern=r"sm(\d{2,3}|90a)|portable",  # sm_90 is always built as sm_90a
    arch_example="sm_90",
    target_for=lambda name: PORTABLE if name == "portable" else cuda_target(int(name.strip("sma"))),
    flags=("-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"),
    language="CUDA",
    targets=_by_name(PORTABLE),
    dialect=Dialect(
        header="cuda_runtime.h",
        api="cuda",
        wave_lanes="32",
        lane_mask="uint32_t",
        shuffle="__shfl_sync(group_mask(lanes), value, lane, lanes)",
        shuffle_xor="__shfl_xor_sync(group_mask(lanes), value, distance, lanes)",
        shuffle_up="__shfl_up_sync(group_mask(lanes), value, distance, lanes)",
        ballot="__ballot_sync(0xffffffffu, vote)",
        agreement=(  # written in C++, it takes twice the instructions
            'asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0;"\n'
            '             "vote.sync.ballot.b32 %0, p, -1; @!p not.b32 %0, %0; }"\n'
            '             : "=r"(mask) : "r"(flag))'
        ),
        wave_sync="__syncwarp(group_mask(lanes))",
        add_and_release=(  # unlike __threadfence(), it leaves the L1 cache as it is
            'asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"\n'
            '             : "=r"(count) : "l"(counter), "r"(amount) : "memory")'
        ),
        acquire=(
            'asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"\n'
            '             : "=r"(count) : "l"(counter) : "memory")'
        ),
        population_count="__popc(mask)",
        read_once="__ldcs(address)",
        write_once="__stcs(address, word)",
        prefetch='asm volatile("prefetch.global.L2 [%0];" : : "l"(address))',
        half_to_float='asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half.bits))',
        float_to_half='asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value))',
        dynamic_shared="extern __shared__ uint4 words[];",
        launch_bounds="__launch_bounds__(threads, blocks)",
        allow_shared=(
            "cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, "
            "shared_bytes)"
        ),
        most_threads=32 * (2**31 - 1),
        old_driver_statuses=("cudaErrorInsufficientDriver", "cudaErrorUnsupportedPtxVersion"),
        has_dependent_launch=True,
        array_registers=128,
    ),
    triton=TritonTraits(
        platform="gpu",
        fp32_precision="tf32x3",  # three tf32 products are as good as one in fp32
        bf16_precision="tf32",
        accumulator_elements={2: 8192, 4: 4096},
        product_depth={2: 64, 4: 32},
        pipeline_stages=3,
        racy_generations=(10, 11),  # https://github.com/triton-lang/triton/issues/10590
        cramped_generations=(7,),
    ),
    requirement=Requirement("CUDA", at_least="12", reason="older releases cannot target Hopper"),
)

HIP = Backend(
    name="hip",
    device_type="cuda",  # a ROCm build of PyTorch keeps the name
    template_pattern="simt/{operator}/{template}.cu.j2",
    source_suffix=".hip",
    arch_pattern=r"gfx[\da-f]{3,4}",
    arch_example="gfx942",
    target_for=hip_target,
    # The run path lets a build, which has no torch to bring a runtime, load what it has compiled.
    flags=("-std=c++17", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-frtlib-add-rpath"),
    language="HIP",
    targets=_by_name(*map(hip_target, ("gfx90a", "gfx942", "gfx950", "gfx1100"))),
    dialect=Dialect(
        header="hip/hip_runtime.h",
        api="hip",
        wave_lanes="KERNELGEN_WAVE_LANES",
        lane_mask="uint64_t",
        shuffle="__shfl(value, lane, lanes)",
        shuffle_xor="__shfl_xor(value, distance, lanes)",
        shuffle_up="__shfl_up(value, distance, lanes)",
        ballot="__ballot(vote)",
        agreement="mask = ballot(flag != 0) ^ (flag ? 0 : ~LaneMask(0))",
        wave_sync=(
            '__builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");\n'
            "__builtin_amdgcn_wave_barrier();\n"
            '__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront")'
        ),
        add_and_release="count = __atomic_fetch_add(counter, amount, __ATOMIC_RELEASE)",
        acquire="count = __atomic_load_n(counter, __ATOMIC_ACQUIRE)",
        population_count="__popcll(mask)",
        read_once="*address",
        write_once="*address = word",
        prefetch="(void)address",  # gfx9 and gfx11 have no such instruction
        half_to_float="value = __builtin_bit_cast(_Float16, half)",
        float_to_half="half = __builtin_bit_cast(Half, _Float16(value))",
        dynamic_shared="HIP_DYNAMIC_SHARED(uint4, words)",
        launch_bounds="__launch_bounds__(threads)",  # a second value would count waves
        allow_shared="",
        most_threads=2**32 - 1,
        old_driver_statuses=(),
        has_dependent_launch=False,
        array_registers=64,
    ),
    triton=TritonTraits(  # it has matrix units for fp32, and 64 KiB of shared memory
        platform="gpu",
        fp32_precision="ieee",
        bf16_precision="ieee",
        accumulator_elements={2: 4096, 4: 4096},
        product_depth={2: 64, 4: 32},
        pipeline_stages=2,
    ),
    requirement=Requirement("ROCm", at_least="6", reason="older releases cannot target gfx942"),
)

ASCEND = Backend(
    name="ascend",
    device_type="npu",
    template_pattern=TRITON_TEMPLATES,
    source_suffix=None,
    arch_pattern=r"(ascend|9\d\d).*",
    arch_example="Ascend910B4",
    target_for=Target,
    triton=TritonTraits(  # a 910B has matrix units for fp32, and a buffer of 192 KiB
        platform="ascend",
        fp32_precision="ieee",
        bf16_precision="ieee",
        accumulator_elements={2: 4096, 4: 4096},
        product_depth={2: 16, 4: 16},
        pipeline_stages=0,
    ),
    has_launchers=True,
)

BACKENDS = {backend.name: backend for backend in (CPU, CUDA, HIP, ASCEND)}
