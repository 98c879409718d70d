# add_levels(target) gives a target the kernels, compiled for each level of the target's processor.
include(CheckCXXCompilerFlag)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(csrc ${CMAKE_CURRENT_LIST_DIR})

find_package(Threads REQUIRED)

# Compiles level.cpp once more, with the flags that follow `vector_bits`. Levels link from the
# plainest up, so that a library function which several of them emit is one that runs anywhere.
function(add_level target name vector_bits)
  add_library(${name} OBJECT ${csrc}/level.cpp)
  target_compile_definitions(${name} PRIVATE SAPWOOD_LEVEL=${name}
                                             SAPWOOD_VECTOR_BITS=${vector_bits})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_compile_definitions(${target} PRIVATE SAPWOOD_HAS_${name})
  target_link_libraries(${target} PRIVATE ${name})
endfunction()

function(add_levels target)
  target_sources(${target} PRIVATE ${csrc}/detect.cpp ${csrc}/pool.cpp)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    add_level(${target} neon 128 -DSAPWOOD_NEON)
    add_level(${target} dotprod 128 -DSAPWOOD_NEON -march=armv8.2-a+dotprod)
    add_level(${target} i8mm 128 -DSAPWOOD_NEON -march=armv8.2-a+dotprod+i8mm)
    return()
  endif()
  add_level(${target} portable 128)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(avx2 -mavx2 -mfma -mf16c -mprfchw)
    # Tests set this, to run the wider levels on stand-ins for their instructions.
    if(NOT SAPWOOD_EMULATED)
      set(avx512bw -mavx512bw -mavx512dq -mavx512vl)
      set(avx512 ${avx512bw} -mavx512vnni -mavx512bf16)
      set(amx ${avx512} -mamx-tile -mamx-bf16 -mamx-int8)
    endif()
    add_level(${target} avx2 256 ${avx2})
    add_level(${target} avx512bw 512 ${avx2} ${avx512bw})
    add_level(${target} avx512 512 ${avx2} ${avx512} -DSAPWOOD_VNNI)
    check_cxx_compiler_flag(-mamx-bf16 compiler_has_amx)
    if(compiler_has_amx AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
      add_level(${target} amx 512 ${avx2} ${amx} -DSAPWOOD_VNNI -DSAPWOOD_AMX)
    endif()
  endif()
endfunction()
