// Integer products: rounding a group of activations, and multiplying by it.
#pragma once

#include <limits>

#include "tile.h"

namespace sapwood {
namespace {

// What turns one row's integer sum over a group into a float: (sum + offset) x scale.
template <class D>
struct GroupScale {
  float scale;
  int32_t offset;
};

// The scale that takes the largest of some values to `limit`. It is NaN unless all are finite, so
// that rounding cannot hide a fault.
INLINE float scale_for(int count, int limit, auto vector_at) {
  Ints largest{};  // as integers, NaN and infinity rank above every number
  for (int i = 0; i < count; i += kLanes) largest = max(largest, Ints(abs(vector_at(i))));
  const float size = std::bit_cast<float>(max_of(largest));
  return std::isfinite(size) ? max(size / limit, 0x1p-126f) : NAN;
}

// `row` is the row's first line in the group.
template <class D>
void round_group(const Floats* x, int count, Line* row, GroupScale<D>& group) {
  using Input = D::Input;
  constexpr int kLimit = std::numeric_limits<Input>::max();
  const float scale = scale_for(count, kLimit, [&](int i) { return x[i / kLanes]; });
  Ints total{};
  for (int i = 0; i < count; i += kLanes) {
    const Ints rounded = nearest(x[i / kLanes] * (1 / scale));
    store(input_at<D>(row, i), __builtin_convertvector(rounded, Vector<Input>));
    total += rounded;
  }
  group = {scale, -D::kWeightOffset * sum_of(total)};
}

inline void round_group(const Floats* x, int count, Line* row, GroupScale<WordDot>& group) {
  Floats squares[2] = {};
  for (int i = 0; i < count / kLanes; i += 2) {
    squares[0] += x[i] * x[i], squares[1] += x[i + 1] * x[i + 1];
  }
  // Squares vanish below the least length, and the true one must not be over what is taken.
  const float length = std::sqrt(sum_of(squares[0] + squares[1]));
  const float scale = std::isfinite(length) ? max(length, 0x1p-50f) / WordDot::kInputLength : NAN;
  for (int i = 0; i < count; i += kLanes) {
    const Ints rounded = nearest(x[i / kLanes] * (1 / scale));
    store(input_at<WordDot>(row, i), __builtin_convertvector(rounded, Vector<int16_t>));
  }
  group = {scale, 0};
}

template <class D, int Rows>
INLINE void multiply_group(Ints (&sums)[Rows][2], const Line* x, const GroupScale<D>*, int lines,
                           const typename D::Weight* w, Prefetch& prefetch) {
  multiply<D>(sums, x, lines * kLineSteps, w, D::kStepWeights, prefetch);
}

#if SAPWOOD_VECTOR_BITS == 256

// AVX2 multiplies bytes into 16-bit sums, which saturate, and widening those costs as much again.
// So four steps, a quad, are added in 16 bits, and the activations are scaled to make that exact.
//
// A 16-bit lane then sums eight products, a set. Weights are from 0 to 255, so it is in range if
// the set's positive activations total at most 128, and likewise its negative ones. Widening is a
// multiplication anyway, so each set gets a scale of its own for nothing: a whole multiple of its
// group's.
constexpr int kQuadInputs = 16;
constexpr float kSetLimit = 124;    // rounding adds at most a half to each of the eight
constexpr int kMaxMultiple = 1024;  // 255 x 128 x 1024 x 64 sets fit in 32 bits

template <>
struct GroupScale<Int8Dot> {
  float scale;
  int32_t offset;
  uint32_t multiples[Int8Dot::kGroup / kQuadInputs];  // each holds those of a quad's two sets
};

inline void round_group(const Floats* x, int count, Line* row, GroupScale<Int8Dot>& group) {
  // A quad is two vectors. Lanes 0, 1, 4 and 5 of both are one set, and the rest the other.
  const auto set_sums = [](Floats v) {
    v += _mm256_permute_ps(v, 0b10'11'00'01);
    return v + _mm256_permute2f128_ps(v, v, 1);
  };
  Floats needs[Int8Dot::kGroup / kQuadInputs];  // the least scale of each lane's set
  const int quads = count / kQuadInputs;
  const float scale = scale_for(quads * kLanes, kMaxMultiple - 1, [&](int i) {
    const Floats a = x[i / kLanes * 2], b = x[i / kLanes * 2 + 1];
    return needs[i / kLanes] =
               (set_sums(abs(a) + abs(b)) + abs(set_sums(a + b))) * (0.5f / kSetLimit);
  });
  Bits total{};
  for (int quad = 0; quad < quads; ++quad) {
    const Floats multiples = _mm256_ceil_ps(max(needs[quad] * (1 / scale), splat(1)));
    const Floats factors = 1 / (multiples * scale);
    const __m256i a = _mm256_cvtps_epi32(x[2 * quad] * factors);
    const __m256i b = _mm256_cvtps_epi32(x[2 * quad + 1] * factors);
    const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32(a, b), 0b11'01'10'00);
    store(input_at<Int8Dot>(row, quad * kQuadInputs),
          _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
    const Bits whole = Bits(_mm256_cvtps_epi32(multiples));
    group.multiples[quad] = whole[0] | whole[2] << 16;
    total += (Bits(a) + Bits(b)) * whole;
  }
  // Sums may wrap on the way: with this offset they come back into range.
  group.scale = scale, group.offset = -Int8Dot::kWeightOffset * sum_of(total);
}

// A quad's weights take half of the registers, so the sums stay in memory.
template <class, int Rows>
INLINE void multiply_group(Ints (&sums)[Rows][2], const Line* x, const GroupScale<Int8Dot>* scales,
                           int lines, const uint8_t* w, Prefetch& prefetch) {
  const auto spread = [](const void* word) { return __m256i(broadcast(word)); };
#pragma GCC unroll 1
  for (int quad = 0; quad < 4 * lines; ++quad, w += 4 * Int8Dot::kStepWeights) {
    __m256i weights[4][2];
    for_each_sum<4>([&](int step, int half) {
      if (!half) prefetch.next();
      weights[step][half] = load<__m256i>(w + (2 * step + half) * sizeof(__m256i));
    });
    const std::byte* inputs = x[quad / 4 * Int8Dot::kTileRows].bytes + quad % 4 * kQuadInputs;
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row, inputs += kLineBytes) {
      asm volatile("" : : "r"(sums) : "memory");  // row by row, or the weights are spilled
      __m256i sets[2] = {};
      for_each_sum<4>([&](int step, int half) {
        const __m256i pairs = _mm256_maddubs_epi16(weights[step][half], spread(inputs + 4 * step));
        sets[half] = _mm256_add_epi16(sets[half], pairs);
        asm volatile("" : "+x"(sets[half]));
      });
      for (int half = 0; half < 2; ++half) {
        const __m256i wide = _mm256_madd_epi16(sets[half], spread(scales[row].multiples + quad));
        sums[row][half] = Ints(_mm256_add_epi32(__m256i(sums[row][half]), wide));
      }
    }
  }
}

#endif

}  // namespace
}  // namespace sapwood
