// The sums of a few rows' bytes times a panel's codes, while they are in registers.
#pragma once

#include "groups.h"

#ifdef __ARM_FEATURE_MATMUL_INT8
#include "i8mm.h"
#endif

namespace sapwood {
namespace {

// Activations of 8 bits, against GGUF's types.
template <int Group>
struct CodedDot : Dot<uint8_t, int8_t, Floats, Group> {
  static constexpr Scales kScales = Scales::coded;
  static constexpr int kTileRows = 60;  // which share the cost of unpacking
};

// Unsigned codes have a *centre*, and a sum starts at minus what that will add. So the sum of a set
// may wrap on the way, but ends in range.
template <int Rows>
class PlainSums {
 public:
  INLINE explicit PlainSums(auto start_of) {
    for_each_sum<Rows>([&](int row, int half) { sums_[row][half] = ByteSum(start_of(row)); });
  }

  // Adds the steps from byte `at` of each row's line, times `weights_of(step, half)`.
  template <int Steps>
  INLINE void add(const Line* x, size_t at, auto weights_of) {
    // Where products are added by an instruction of their own, it comes this many rows later. A
    // Zen 3 then keeps its multipliers a tenth busier.
    constexpr int kLag = kSumsInSets ? 2 : 0, kCount = Steps * Rows;
    ByteSum products[kCount][2];
    Bytes weights[2];
#pragma GCC unroll 128
    for (int i = 0; i < kCount + kLag; ++i) {
      const int step = i / Rows, row = i % Rows, late = i - kLag;
      if (i < kCount) {
        if (row == 0) weights[0] = weights_of(step, 0), weights[1] = weights_of(step, 1);
        for_each_sum<1>([&](int, int half) {
          const ByteSum before = kLag ? ByteSum{} : sums_[row][half];
          products[i][half] = add_step(before, x[row].bytes + at, step, weights[half]);
        });
      }
      if (late < 0) continue;
      for_each_sum<1>([&](int, int half) {
        ByteSum& sum = sums_[late % Rows][half];
        sum = kLag ? in_order(sum + products[late][half]) : products[late][half];
      });
    }
  }

  INLINE ByteSum at(int row, int half) const { return sums_[row][half]; }

 private:
  ByteSum sums_[Rows][2];
};

// For codes that were unpacked for several rows, and then passed through `cross_steps`.
#ifdef __ARM_FEATURE_MATMUL_INT8
template <int Rows>
using TileSums = CrossedSums<Rows>;
#else
template <int Rows>
using TileSums = PlainSums<Rows>;
INLINE void cross_steps(Bytes&, Bytes&) {}
#endif

// Of one *run* of a block: the steps whose products are summed before any scale is applied.
template <class Sums, int Steps>
INLINE Sums sum_run(int run, const Line* x, size_t at, auto start_of, auto codes_of) {
  Sums sums(start_of);
  sums.template add<Steps>(x, at + 4 * run * Steps,
                           [&](int step, int half) { return codes_of(run * Steps + step, half); });
  return sums;
}

}  // namespace
}  // namespace sapwood
