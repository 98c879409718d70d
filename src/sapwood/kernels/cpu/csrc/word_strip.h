// Products of two sets of activations as 16-bit integers, which x86 multiplies faster than floats.
//
// Where adding a product takes an instruction of its own, they are Winograd's inner products:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// That is as many instructions, but only half as many need a multiplier, and a Zen 3 runs them a
// sixth faster. The last two terms are summed as each side is rounded, into its *starts*.
#pragma once

#include "tile.h"

namespace sapwood {
namespace {

// A vector's worth of lists of numbers, each in its own lane. A *turn* is two steps, or four
// numbers of each list. A product takes all that were rounded, or else a whole number of *legs*.
//
//   | scales | two vectors of words for each turn | the starts up to the end of each leg |
//
// The scales must keep any word of one side plus any of the other within 16 bits, and a whole
// product within 32. It may wrap on the way.
class WordStrip {
 public:
  static constexpr int kTurnInputs = 4, kLegInputs = 16;
  static constexpr int kLanesTogether = kLanes / 2;  // of the side that is broadcast

  static constexpr size_t vectors_for(unsigned inputs) {
    return 1 + inputs / 2 + inputs / kLegInputs;
  }

  WordStrip(Floats* at, unsigned max_inputs)
      : scales_(at), words_(reinterpret_cast<Bits*>(at + 1)), starts_(words_ + max_inputs / 2) {}

  Floats scales() const { return *scales_; }

  // `at(i)` is number i of every list, and `count` is of whole turns. A scale of NaN stays so.
  INLINE void round(size_t count, Floats scales, auto at) const {
    const Floats factors = 1 / (*scales_ = max(splat(kLeastScale), scales));
    Ints start{};
    Bits *const words = words_, *const starts = starts_;
    for (size_t first = 0; first < count; first += kTurnInputs) {
      Bits steps[2];
      for_each_sum<1>([&](int, int step) {
        const size_t i = first + 2 * step;
        words[first / 2 + step] = steps[step] =
            pair_of(at(i) * factors + kRounder, at(i + 1) * factors + kRounder);
      });
      if constexpr (kWinograd) {
        starts[first / kLegInputs] = Bits(start = add_products(start, steps[0], Words(steps[1])));
      }
    }
  }

  // For both sides of a product, which is at most that of their lengths. Rounding adds 16 to those.
  INLINE void round_by_length(size_t count, auto at) const {
    constexpr float kMaxLength = 46300, kMaxWord = 16380;
    Floats total{}, peak{};  // of squares. The largest sum of a turn bounds the largest.
    for (size_t first = 0; first < count; first += kTurnInputs) {
      Floats squares = at(first) * at(first);
      for (int i = 1; i < kTurnInputs; ++i) squares += at(first + i) * at(first + i);
      total += squares, peak = max(peak, squares);
    }
    Floats scales =
        max(peak * (1 / (kMaxWord * kMaxWord)), total * (1 / (kMaxLength * kMaxLength)));
    for (int i = 0; i < kLanes; ++i) scales[i] = std::sqrt(scales[i]);
    round(count, scales, at);
  }

  // Calls `use(i, half, sums)` with the products of lane `first + i` and all lanes of `rows[half]`,
  // short of the latter's scales.
  template <int Halves>
  INLINE void multiply(size_t first, const WordStrip* rows, size_t count, auto use) const {
    const auto lanes_of = [first](const void* vector) {
      return static_cast<const float*>(vector) + first;
    };
    const auto for_each = [](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanesTogether * Halves; ++i) visit(i / Halves, i % Halves);
    };
    Ints sums[kLanesTogether][Halves] = {};
    if constexpr (kWinograd) {
      const size_t leg = (count - 1) / kLegInputs;
      for_each([&](int i, int half) {
        sums[i][half] = Ints(-rows[half].starts_[leg] - broadcast(lanes_of(starts_ + leg) + i));
      });
    }
    const float *own = lanes_of(words_), *const end = own + count / 2 * kLanes;
    const Bits* theirs[] = {rows[0].words_, rows[Halves - 1].words_};
    do {
      asm("" : "+r"(own));  // or each lane gets a pointer of its own
      for_each([&](int i, int half) {
        add_turn(sums[i][half], broadcast(own + i), broadcast(own + kLanes + i), theirs[half][0],
                 theirs[half][1]);
      });
      own += 2 * kLanes, theirs[0] += 2, theirs[1] += 2;
    } while (own < end);
    const float* scales = lanes_of(scales_);
    for_each([&](int i, int half) { use(i, half, floats_of(sums[i][half]) * scales[i]); });
  }

 private:
  static constexpr bool kWinograd = kSumsInSets;
  static constexpr float kLeastScale = 0x1p-60f;  // the squares of smaller numbers may vanish

  INLINE static Bits pair_of(Floats low, Floats high) {
#if SAPWOOD_VECTOR_BITS == 256
    return Bits(_mm256_blend_epi16(__m256i(low), __m256i(Bits(high) << 16), 0b10101010));
#else
    return (Bits(low) & 0xFFFF) | Bits(high) << 16;
#endif
  }

  INLINE static void add_turn(Ints& sum, Bits a0, Bits a1, Bits b0, Bits b1) {
    if constexpr (kWinograd) {
      sum = add_products(sum, Bits(Sets(a0) + Sets(b1)), Words(Sets(a1) + Sets(b0)));
    } else {
      sum = add_products(add_products(sum, a0, Words(b0)), a1, Words(b1));
    }
  }

  Floats* scales_;
  Bits *words_, *starts_;
};

}  // namespace
}  // namespace sapwood
