// Arm's product of two rows of 8 bytes with two outputs', which is twice a dot product's work.
//
// It takes two steps at once. Their weights are *crossed*: the first vector holds both steps of
// outputs 0 and 1, and the second those of outputs 2 and 3. The sums of two rows lie likewise.
#pragma once

#include "groups.h"

namespace sapwood {
namespace {

// Crosses the weights of two steps.
INLINE void cross_steps(Bytes& first, Bytes& second) {
  const auto a = uint32x4_t(first), b = uint32x4_t(second);
  first = Bytes(vzip1q_u32(a, b)), second = Bytes(vzip2q_u32(a, b));
}

// `PlainSums`, for crossed weights. A last row without a partner is taken twice.
template <int Rows>
class CrossedSums {
 public:
  INLINE explicit CrossedSums(auto start_of) {
    for_each_sum<kEvenRows>([&](int row, int half) {
      sums_[row][half] = join(Ints(start_of(row & ~1)), Ints(start_of(partner(row))), 0);
    });
  }

  template <int Steps>
  INLINE void add(const Line* x, size_t first, auto weights_of) {
#pragma GCC unroll 4
    for (int part = 0; part < Steps / 2; ++part) {
      const size_t at = first + part / 2 * kQuadInputs;
      for_each_sum<kEvenRows>([&](int row, int half) {
        const auto inputs = join(load<int8x16_t>(x[row & ~1].bytes + at),
                                 load<int8x16_t>(x[partner(row)].bytes + at), part % 2);
        const auto weights = int8x16_t(weights_of(2 * part + row % 2, half));
        sums_[row][half] = vmmlaq_s32(sums_[row][half], inputs, weights);
      });
    }
  }

  INLINE Ints at(int row, int half) const {
    return join(sums_[row & ~1][half], sums_[row | 1][half], row % 2);
  }

 private:
  static constexpr int kEvenRows = Rows + Rows % 2;

  static constexpr int partner(int row) { return min(row | 1, Rows - 1); }

  // The lower or the upper half of each.
  template <class V>
  INLINE static V join(V first, V second, bool upper) {
    const auto a = uint64x2_t(first), b = uint64x2_t(second);
    return V(upper ? vzip2q_u64(a, b) : vzip1q_u64(a, b));
  }

  Ints sums_[kEvenRows][2];
};

// Packed with its weights crossed.
struct CrossedInt8Dot : Int8Dot {
  static constexpr int place(int input, int output) {
    const int vector = (input / 8 * 2 + output % kLanes / 2) * 2 + output / kLanes;
    return vector * sizeof(Bytes) + output % 2 * 8 + input % 8;
  }
};

template <class, int Rows>
INLINE void multiply_group(Ints (&sums)[Rows][2], const Line* x, const GroupScale<CrossedInt8Dot>*,
                           int lines, const int8_t* w, Prefetch& prefetch) {
  using D = CrossedInt8Dot;
  CrossedSums<Rows> crossed([](int) { return Ints{}; });
#pragma GCC unroll 1
  for (unsigned quad = 0; quad < 4u * lines; ++quad, w += 4 * D::kStepWeights) {
    prefetch.next(), prefetch.next();
    crossed.template add<4>(
        x + quad / 4 * D::kTileRows, quad % 4 * kQuadInputs,
        [&](int step, int half) { return D::load(w + step * D::kStepWeights, half); });
  }
  for_each_sum<Rows>([&](int row, int half) { sums[row][half] += crossed.at(row, half); });
}

}  // namespace
}  // namespace sapwood
