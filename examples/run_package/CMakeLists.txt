# A program with libtorch and no Python. docs/shipping.md shows how to build and run it.
cmake_minimum_required(VERSION 3.21)
project(run_package LANGUAGES CXX)

set(TORCH "" CACHE PATH "The folder of libtorch, or of the torch package, which has lib and include")
set(SHIPPED "" CACHE PATH "The folder that kernelgen.shipping.package wrote")

add_executable(run_package main.cpp)
target_compile_features(run_package PRIVATE cxx_std_20)
target_include_directories(run_package SYSTEM PRIVATE "${TORCH}/include" "${SHIPPED}")
target_link_directories(run_package PRIVATE "${TORCH}/lib" "${SHIPPED}")
# libtorch brings in the GPU's library, which registers itself, so none of these may be left out.
target_link_libraries(run_package PRIVATE -Wl,--no-as-needed torch torch_cpu c10 kernelgen_operators)
