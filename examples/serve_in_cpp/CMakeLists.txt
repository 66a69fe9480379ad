# A program with no Python and no torch. docs/c-library.md shows how to build and run it.
cmake_minimum_required(VERSION 3.21)
project(serve LANGUAGES CXX)

set(KERNELS "${CMAKE_CURRENT_BINARY_DIR}/kernels" CACHE PATH "The --out of `kernelgen render`")
set(CPU_ARCH avx2 CACHE STRING "avx512, avx2 or generic")
set(CUDA_ARCH "" CACHE STRING "Such as portable or sm_90, to make serve_cuda too")
set(HIP_ARCH "" CACHE STRING "Such as gfx942, to make serve_hip too")

include("${KERNELS}/kernelgen.cmake")
find_package(nlohmann_json 3 REQUIRED)

# The host checks the file, whichever device serves it.
kernelgen_add_library(file_kernels ARCH ${CPU_ARCH} VARIANTS serving.upkeep)
add_library(serving_file STATIC serving_file.cpp)
target_link_libraries(serving_file PRIVATE file_kernels nlohmann_json::nlohmann_json)

function(add_program backend arch)
  kernelgen_add_library(${backend}_kernels ARCH ${arch}
                        VARIANTS quantized.lookup_keyed_int8_to_fp32 sampling.sampler_fp32)
  add_executable(serve_${backend} main.cpp)
  target_compile_definitions(serve_${backend} PRIVATE ON_${backend})
  target_link_libraries(serve_${backend} PRIVATE ${backend}_kernels serving_file ${ARGN})
  set_target_properties(serve_${backend} PROPERTIES CUDA_ARCHITECTURES OFF HIP_ARCHITECTURES OFF)
endfunction()

add_program(cpu ${CPU_ARCH})
if(CUDA_ARCH)
  enable_language(CUDA)
  add_program(cuda ${CUDA_ARCH})
  target_include_directories(serve_cuda PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endif()
if(HIP_ARCH)
  enable_language(HIP)
  add_program(hip ${HIP_ARCH})
  target_include_directories(serve_hip SYSTEM PRIVATE "${CMAKE_HIP_COMPILER_ROCM_ROOT}/include")
  target_compile_definitions(serve_hip PRIVATE __HIP_PLATFORM_AMD__)
endif()
