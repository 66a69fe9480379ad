"""Backends as data: where their templates are, how they spell things, and what they compile for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kernelgen.genscript.versions import Requirement


@dataclass(frozen=True)
class Target:
    """One instruction set that a library is compiled for."""

    name: str
    flags: tuple[str, ...] = ()
    cpu_features: frozenset[str] = frozenset()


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
    launch: str


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    device_type: str  # of the tensors that its kernels take
    template_folder: str
    source_suffix: str
    flags: tuple[str, ...] = ()
    targets: Mapping[str, Target] = field(default_factory=dict)
    dialect: Dialect | None = None
    requirement: Requirement | None = None

    def __repr__(self) -> str:
        return self.name


def _by_name(*targets: Target) -> dict[str, Target]:
    return {target.name: target for target in targets}


def _x86_target(name: str, features: str) -> Target:
    flags = tuple(f"-m{feature}" for feature in features.split())
    return Target(name, flags, frozenset(features.split()))


def cuda_target(capability: int) -> Target:
    arch = "90a" if capability == 90 else capability  # which adds Hopper's warp-group products
    return Target(f"sm_{capability}", (f"-gencode=arch=compute_{arch},code=sm_{arch}",))


def hip_target(arch: str) -> Target:
    # The host pass of the compiler cannot see the wave width, so each library is built for one.
    lanes = 64 if arch.startswith("gfx9") else 32
    return Target(arch, (f"--offload-arch={arch}", f"-DKERNELGEN_WAVE_LANES={lanes}"))


CPU = Backend(
    name="cpu",
    device_type="cpu",
    template_folder="cpu",
    source_suffix=".cpp",
    flags=(
        *("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fopenmp"),
        *("-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast"),
    ),
    targets=_by_name(  # best first
        _x86_target("avx512", "avx2 fma f16c bmi2 avx512f avx512bw avx512dq avx512vl"),
        _x86_target("avx2", "avx2 fma f16c bmi2"),
        Target("generic"),
    ),
)

CUDA = Backend(
    name="cuda",
    device_type="cuda",
    template_folder="simt",
    source_suffix=".cu",
    flags=("-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"),
    targets=_by_name(
        Target(
            "portable",
            (
                "-gencode=arch=compute_80,code=sm_80",
                "-gencode=arch=compute_90,code=[sm_90,compute_90]",
            ),
        )
    ),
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
        launch=(
            "constexpr auto kLimit = cudaFuncAttributeMaxDynamicSharedMemorySize;\n"
            "if (shared_bytes) cudaFuncSetAttribute(kernel, kLimit, shared_bytes);\n"
            "kernel<<<blocks, threads, shared_bytes, stream>>>(arguments...)"
        ),
    ),
    requirement=Requirement("CUDA", at_least="12", reason="older releases cannot target Hopper"),
)

HIP = Backend(
    name="hip",
    device_type="cuda",  # a ROCm build of PyTorch keeps the name
    template_folder="simt",
    source_suffix=".hip",
    # The run path lets a build, which has no torch to bring a runtime, load what it has compiled.
    flags=("-std=c++17", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-frtlib-add-rpath"),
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
        launch="hipLaunchKernelGGL(kernel, blocks, threads, shared_bytes, stream, arguments...)",
    ),
    requirement=Requirement("ROCm", at_least="6", reason="older releases cannot target gfx942"),
)

ASCEND = Backend(name="ascend", device_type="npu", template_folder="triton", source_suffix=".py")

BACKENDS = {backend.name: backend for backend in (CPU, CUDA, HIP, ASCEND)}
