# Builds the CPU kernels, sapwood.kernels.cpu._native. `pip install .` runs this.
cmake_minimum_required(VERSION 3.18...3.31)
project(sapwood LANGUAGES CXX)
include(src/sapwood/kernels/cpu/csrc/levels.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE ${csrc}/module.cpp)
add_levels(_native)
install(TARGETS _native LIBRARY DESTINATION sapwood/kernels/cpu)
