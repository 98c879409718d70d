// Finds the levels that this build has and this machine can run. Each needs all that the one before
// it does.
#include "level.h"

#ifdef __APPLE__
#include <sys/sysctl.h>
#elif defined(SAPWOOD_HAS_neon)
#include <sys/auxv.h>
#elif defined(SAPWOOD_HAS_amx)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#ifndef SAPWOOD_CPU_HAS  // tests define it when they emulate the instructions
#define SAPWOOD_CPU_HAS __builtin_cpu_supports
#endif

namespace sapwood {

#ifdef SAPWOOD_HAS_neon

namespace {

// Only the system may ask an Arm processor what it has.
struct Feature {
  const char* macos_name;
  int linux_word, linux_bit;
};
constexpr Feature kDotProduct{"hw.optional.arm.FEAT_DotProd", 1, 20};
constexpr Feature kInt8Matrices{"hw.optional.arm.FEAT_I8MM", 2, 13};

bool cpu_has(Feature feature) {
#ifdef __APPLE__
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(feature.macos_name, &value, &size, nullptr, 0) == 0 && value;
#else
  return getauxval(feature.linux_word == 1 ? AT_HWCAP : AT_HWCAP2) >> feature.linux_bit & 1;
#endif
}

}  // namespace

std::vector<const Level*> usable_levels() {
  if (!cpu_has(kDotProduct)) return {&neon};
  if (!cpu_has(kInt8Matrices)) return {&neon, &dotprod};
  return {&neon, &dotprod, &i8mm};
}

#else

#ifdef SAPWOOD_HAS_amx
// Linux lends the matrix registers only to a process that asks.
static bool may_use_amx() {
#ifdef SAPWOOD_EMULATED
  return true;
#else
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
}
#endif

std::vector<const Level*> usable_levels() {
  std::vector<const Level*> levels{&portable};
#ifdef SAPWOOD_HAS_avx2
  if (!SAPWOOD_CPU_HAS("avx2") || !SAPWOOD_CPU_HAS("fma")) return levels;
  levels.push_back(&avx2);
  if (!SAPWOOD_CPU_HAS("avx512bw") || !SAPWOOD_CPU_HAS("avx512dq") ||
      !SAPWOOD_CPU_HAS("avx512vl")) {
    return levels;
  }
  levels.push_back(&avx512bw);
  if (!SAPWOOD_CPU_HAS("avx512vnni") || !SAPWOOD_CPU_HAS("avx512bf16")) return levels;
  levels.push_back(&avx512);
#endif
#ifdef SAPWOOD_HAS_amx
  // Every processor with the matrix registers multiplies bfloat16 and int8 in them.
  if (may_use_amx()) levels.push_back(&amx);
#endif
  return levels;
}

#endif

}  // namespace sapwood
