# Builds the guest of calls.h, with the levels and flags that an Arm machine's own build has.
cmake_minimum_required(VERSION 3.18...3.31)
project(guest LANGUAGES CXX)
include(../../../../src/sapwood/kernels/cpu/csrc/levels.cmake)

add_executable(guest guest.cpp)
target_include_directories(guest PRIVATE ${csrc})
# Loaded high, clear of the addresses that a host's Python may have.
target_link_options(guest PRIVATE -static-pie -Wl,--wrap=memset)
add_levels(guest)
