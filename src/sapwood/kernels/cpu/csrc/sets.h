// Rounding activations to bytes, 16 at a time: a *quad*, which is four steps and two sets.
#pragma once

#include "products.h"

namespace sapwood {
namespace {

constexpr int kQuadInputs = 16, kQuadVectors = kQuadInputs / kLanes;

// Each lane's neighbour in its set.
INLINE auto partners_of(auto x) {
  const auto pairs = Vector<uint64_t, kLanes / 2>(x);
#if SAPWOOD_VECTOR_BITS == 256
  return decltype(x)(_mm256_permute_ps(Floats(pairs), 0b10'11'00'01));
#else
  return decltype(x)(pairs << 32 | pairs >> 32);
#endif
}

// Gives each lane the combination of its set's, which are lanes 0 and 1, or 2 and 3, of every 4.
template <class V>
INLINE V over_sets(V x, auto combine) {
  x = combine(x, partners_of(x));
#if SAPWOOD_VECTOR_BITS == 512
  x = combine(x, V(_mm512_shuffle_f32x4(Floats(x), Floats(x), 0b10'11'00'01)));
  x = combine(x, V(_mm512_shuffle_f32x4(Floats(x), Floats(x), 0b01'00'11'10)));
#elif SAPWOOD_VECTOR_BITS == 256
  x = combine(x, V(_mm256_permute2f128_ps(Floats(x), Floats(x), 1)));
#endif
  return x;
}

INLINE auto set_sums(auto x) {
  return over_sets(x, [](auto a, auto b) { return a + b; });
}

// The two sets' numbers as one word.
INLINE uint32_t word_of(Bits sets) {
  const Sets halves = Sets(sets);
  return std::bit_cast<uint32_t>(Vector<uint16_t, 2>{halves[0], halves[4]});
}

// Returns the sum of its vectors as rounded: unsigned, since what NaN became may be any number.
INLINE Bits round_quad(const Floats* x, Floats factors, void* to) {
  Ints rounded[kQuadVectors];
  Bits sums{};
  for (int i = 0; i < kQuadVectors; ++i) sums += Bits(rounded[i] = nearest(x[i] * factors));
#if SAPWOOD_VECTOR_BITS == 256
  const __m256i pairs = _mm256_packs_epi32(__m256i(rounded[0]), __m256i(rounded[1]));
  const __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
  store(to, _mm_shuffle_epi32(bytes, 0b11'01'10'00));
#elif defined(SAPWOOD_NEON)
  const auto words = [&](int i) { return vuzp1q_s16(Words(rounded[i]), Words(rounded[i + 1])); };
  store(to, vuzp1q_u8(Bytes(words(0)), Bytes(words(2))));
#else
  for (int i = 0; i < kQuadVectors; ++i) {
    store(static_cast<int8_t*>(to) + i * kLanes,
          __builtin_convertvector(rounded[i], Vector<int8_t>));
  }
#endif
  return sums;
}

}  // namespace
}  // namespace sapwood
