# Builds the CPU kernels, sapwood.kernels.cpu._native. `pip install .` runs this.
cmake_minimum_required(VERSION 3.18...3.31)
project(sapwood LANGUAGES CXX)
include(CheckCXXCompilerFlag)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(csrc src/sapwood/kernels/cpu/csrc)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE ${csrc}/module.cpp ${csrc}/pool.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION sapwood/kernels/cpu)

# Compiles level.cpp once more, with the flags that follow `vector_bits`. Levels link from the
# plainest up, so that a library function which several of them emit is one that runs anywhere.
function(add_level name vector_bits)
  add_library(${name} OBJECT ${csrc}/level.cpp)
  target_compile_definitions(${name} PRIVATE SAPWOOD_LEVEL=${name} SAPWOOD_VECTOR_BITS=${vector_bits})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_compile_definitions(_native PRIVATE SAPWOOD_HAS_${name})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_level(portable 128)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  # Tests set these two, to run the wider levels on stand-ins for their instructions.
  set(SAPWOOD_AVX512_FLAGS "-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni;-mavx512bf16" CACHE STRING "")
  set(SAPWOOD_AMX_FLAGS "-mamx-tile;-mamx-bf16;-mamx-int8" CACHE STRING "")
  add_level(avx2 256 ${avx2})
  add_level(avx512 512 ${avx2} ${SAPWOOD_AVX512_FLAGS})
  check_cxx_compiler_flag(-mamx-bf16 compiler_has_amx)
  if(compiler_has_amx AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_level(amx 512 ${avx2} ${SAPWOOD_AVX512_FLAGS} ${SAPWOOD_AMX_FLAGS} -DSAPWOOD_AMX)
  endif()
endif()
