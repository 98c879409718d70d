// Floats under 1e-38, with which many x86 processors multiply a hundred times more slowly.
#pragma once

namespace sapwood {
namespace {

// While it lives, the thread reads and writes them as 0.
class [[maybe_unused]] DenormalsAsZero {
#ifdef __x86_64__
 public:
  DenormalsAsZero() { __builtin_ia32_ldmxcsr(before_ | kFlushResults | kFlushInputs); }
  ~DenormalsAsZero() { __builtin_ia32_ldmxcsr(before_); }

 private:
  static constexpr unsigned kFlushResults = 1 << 15, kFlushInputs = 1 << 6;
  const unsigned before_ = __builtin_ia32_stmxcsr();
#endif
};

}  // namespace
}  // namespace sapwood
