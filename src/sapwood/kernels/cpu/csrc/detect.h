// Finds the levels that this build has and this machine can run.
#pragma once

#include <vector>

#include "level.h"

#ifdef SAPWOOD_HAS_amx
#include <sys/syscall.h>
#include <unistd.h>
#endif

#ifndef SAPWOOD_CPU_HAS  // tests define it when they emulate the instructions
#define SAPWOOD_CPU_HAS __builtin_cpu_supports
#endif

namespace sapwood {

#ifdef SAPWOOD_HAS_amx
// Linux lends the matrix registers only to a process that asks.
inline bool may_use_amx() {
#ifdef SAPWOOD_EMULATED
  return true;
#else
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
}
#endif

// From the slowest to the fastest. Each needs all that the one before it does.
inline std::vector<const Level*> usable_levels() {
  std::vector<const Level*> levels{&portable};
#ifdef SAPWOOD_HAS_avx2
  if (!SAPWOOD_CPU_HAS("avx2") || !SAPWOOD_CPU_HAS("fma")) return levels;
  levels.push_back(&avx2);
#endif
#ifdef SAPWOOD_HAS_avx512
  if (!SAPWOOD_CPU_HAS("avx512bw") || !SAPWOOD_CPU_HAS("avx512dq") ||
      !SAPWOOD_CPU_HAS("avx512vl") || !SAPWOOD_CPU_HAS("avx512vnni") ||
      !SAPWOOD_CPU_HAS("avx512bf16")) {
    return levels;
  }
  levels.push_back(&avx512);
#endif
#ifdef SAPWOOD_HAS_amx
  // Every processor with the matrix registers multiplies bfloat16 and int8 in them.
  if (may_use_amx()) levels.push_back(&amx);
#endif
  return levels;
}

}  // namespace sapwood
