// Integer products: rounding a group of activations, and multiplying by it.
#pragma once

#include <limits>

#include "sets.h"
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

// How many units each of some scales must be: at least one, and rounded up. The slack keeps what is
// whole but for rounding as it is, so that the number that set the unit loses nothing.
INLINE Ints whole_multiples(Floats needs, float unit) {
  const Floats least = max(needs * (0.999999f / unit), splat(1));
  const Ints near = nearest(least);
  return near - (floats_of(near) < least);
}

// Rounds 16 numbers to multiples of `scale`, and returns what `round_quad` does.
INLINE Bits round_inputs(const Floats* x, float scale, int8_t* to) {
  return round_quad(x, splat(1 / scale), to);
}

INLINE Bits round_inputs(const Floats* x, float scale, int16_t* to) {
  Ints rounded[kQuadVectors];
  Bits sums{};
  for (int i = 0; i < kQuadVectors; ++i) sums += Bits(rounded[i] = nearest(x[i] * (1 / scale)));
#if SAPWOOD_VECTOR_BITS == 256
  const __m256i pairs = _mm256_packs_epi32(__m256i(rounded[0]), __m256i(rounded[1]));
  store(to, _mm256_permute4x64_epi64(pairs, 0b11'01'10'00));
#else
  for (int i = 0; i < kQuadVectors; ++i) {
    store(to + i * kLanes, __builtin_convertvector(rounded[i], Vector<int16_t>));
  }
#endif
  return sums;
}

// `row` is the row's first line in the group.
template <class D>
void round_group(const Floats* x, int count, Line* row, GroupScale<D>& group) {
  using Input = D::Input;
  constexpr int kLimit = std::numeric_limits<Input>::max();
  const float scale = scale_for(count, kLimit, [&](int i) { return x[i / kLanes]; });
  Bits total{};
  for (int i = 0; i < count; i += kQuadInputs) {
    total += round_inputs(x + i / kLanes, scale, input_at<D>(row, i));
  }
  group = {scale, int32_t(-D::kWeightOffset * sum_of(total))};
}

inline void round_group(const Floats* x, int count, Line* row, GroupScale<WordDot>& group) {
  Floats squares[2] = {};
  for (int i = 0; i < count / kLanes; i += 2) {
    squares[0] += x[i] * x[i], squares[1] += x[i + 1] * x[i + 1];
  }
  const float length = std::sqrt(sum_of(squares[0] + squares[1]));
  const float scale =
      std::isfinite(length) ? max(length, WordDot::kLeastLength) / WordDot::kInputLength : NAN;
  for (unsigned i = 0; i < unsigned(count); i += kQuadInputs) {
    round_inputs(x + i / kLanes, scale, input_at<WordDot>(row, i));
  }
  group = {scale, 0};
}

template <class D, int Rows>
INLINE void multiply_group(Ints (&sums)[Rows][2], const Line* x, const GroupScale<D>*, int lines,
                           const typename D::Weight* w, Prefetch& prefetch) {
  multiply<D>(sums, x, lines * kLineSteps, w, D::kStepWeights, prefetch);
}

#if SAPWOOD_VECTOR_BITS > 128 && !defined(SAPWOOD_VNNI)

// These multiply bytes into 16-bit sums, which saturate, and widening those costs as much again.
// So four steps, a quad, are added in 16 bits, and the activations are scaled to make that exact.
//
// A 16-bit lane then sums eight products, a set. Weights are from 0 to 255, so it is in range if
// the set's positive activations total at most 128, and likewise its negative ones. Widening is a
// multiplication anyway, so each set gets a scale of its own for nothing: a whole multiple of its
// group's.
constexpr float kSetLimit = 124;    // rounding adds at most a half to each of the eight
constexpr int kMaxMultiple = 1024;  // 255 x 128 x 1024 x 64 sets fit in 32 bits

template <>
struct GroupScale<Int8Dot> {
  float scale;
  int32_t offset;
  uint32_t multiples[Int8Dot::kGroup / kQuadInputs];  // each holds those of a quad's two sets
};

inline void round_group(const Floats* x, int count, Line* row, GroupScale<Int8Dot>& group) {
  Floats needs[Int8Dot::kGroup / kQuadInputs];  // the least scale of each lane's set
  const int quads = count / kQuadInputs;
  const float scale = scale_for(quads * kLanes, kMaxMultiple - 1, [&](int i) {
    const Floats* quad = x + i / kLanes * kQuadVectors;
    Floats sizes = abs(quad[0]), sums = quad[0];
    if constexpr (kQuadVectors == 2) sizes += abs(quad[1]), sums += quad[1];
    return needs[i / kLanes] = (set_sums(sizes) + abs(set_sums(sums))) * (0.5f / kSetLimit);
  });
  Bits total{};
  for (int quad = 0; quad < quads; ++quad) {
    const Ints whole = whole_multiples(needs[quad], scale);
    group.multiples[quad] = word_of(Bits(whole));
    total += Bits(whole) * round_quad(x + quad * kQuadVectors, 1 / (floats_of(whole) * scale),
                                      input_at<Int8Dot>(row, quad * kQuadInputs));
  }
  // Sums may wrap on the way: with this offset they come back into range.
  group.scale = scale, group.offset = -Int8Dot::kWeightOffset * sum_of(total);
}

// A quad's weights take half of the registers, so the sums stay in memory.
template <class, int Rows>
INLINE void multiply_group(Ints (&sums)[Rows][2], const Line* x, const GroupScale<Int8Dot>* scales,
                           int lines, const uint8_t* w, Prefetch& prefetch) {
#pragma GCC unroll 1
  for (int quad = 0; quad < 4 * lines; ++quad, w += 4 * Int8Dot::kStepWeights) {
    Bytes weights[4][2];
    for_each_sum<4>([&](int step, int half) {
      if (half * sizeof(Bytes) % kLineBytes == 0) prefetch.next();
      weights[step][half] = Int8Dot::load(w + step * Int8Dot::kStepWeights, half);
    });
    const std::byte* inputs = x[quad / 4 * Int8Dot::kTileRows].bytes + quad % 4 * kQuadInputs;
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row, inputs += kLineBytes) {
      asm volatile("" : : "r"(sums) : "memory");  // row by row, or the weights are spilled
      Sets sets[2] = {};
      for_each_sum<4>([&](int step, int half) {
        sets[half] = add_step(sets[half], inputs, step, weights[step][half]);
      });
      for (int half = 0; half < 2; ++half) {
        const Ints wide = widen_sums(sets[half], broadcast(scales[row].multiples + quad));
        sums[row][half] = Ints(Bits(sums[row][half]) + Bits(wide));
      }
    }
  }
}

#endif

}  // namespace
}  // namespace sapwood
