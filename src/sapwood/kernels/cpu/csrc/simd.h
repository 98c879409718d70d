// Vectors as wide as the level's registers, and the 16-bit floats that they load.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "level.h"

#if SAPWOOD_VECTOR_BITS > 128
#include <immintrin.h>
#elif defined(SAPWOOD_NEON)
#include <arm_neon.h>
#endif

#ifdef __OPTIMIZE__
#define INLINE [[gnu::always_inline]] inline
#else
#define INLINE inline
#endif

namespace sapwood {
namespace {

constexpr int kLanes = SAPWOOD_VECTOR_BITS / 32;

template <class T, int Count = kLanes>
using Vector [[gnu::vector_size(Count * sizeof(T))]] = T;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Bits = Vector<uint32_t>;
using Bytes = Vector<uint8_t, 4 * kLanes>;

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}
#if SAPWOOD_VECTOR_BITS == 256
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }  // GCC compares, then blends
#endif
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int unit) { return ceil_div(a, unit) * unit; }

template <class V>
INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

INLINE Floats splat(float x) { return x - Floats{}; }

INLINE Bits broadcast(const void* word) { return Bits(splat(load<float>(word))); }

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// Combines a vector's lanes by halves.
template <class V, class Combine>
INLINE auto reduce(V v, Combine combine) {
  using Lane = std::remove_cvref_t<decltype(v[0])>;
  constexpr int half = sizeof(V) / sizeof(Lane) / 2;
  if constexpr (half == 1) {
    return combine(v[0], v[1]);
  } else {
    Vector<Lane, half> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return reduce(combine(halves[0], halves[1]), combine);
  }
}

// Lane i of the result combines the lanes of `vector_of(i)`, for a few shuffles a vector.
template <int Count = kLanes>
INLINE auto reduce_each(auto combine, auto vector_of, int first = 0) {
  if constexpr (Count == 1) {
    return vector_of(first);
  } else {
    constexpr int kBit = Count / 2;  // of a lane's number: says which of these two it will serve
    const auto a = reduce_each<kBit>(combine, vector_of, first);
    const auto b = reduce_each<kBit>(combine, vector_of, first + kBit);
    return [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
      using V = decltype(a);
      return combine(V{(I & kBit ? b : a)[I & ~kBit]...}, V{(I & kBit ? b : a)[I | kBit]...});
    }(std::make_integer_sequence<int, kLanes>{});
  }
}

// Swaps a bit of each number's lane with that bit of its vector's index, and then the higher bits.
template <int Bit, int... I>
INLINE void swap_bits(Floats (&all)[kLanes], std::integer_sequence<int, I...> lanes) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Bit) continue;
    const Floats a = all[i], b = all[i + Bit];
    all[i] = Floats{(I & Bit ? b : a)[I & ~Bit]...};
    all[i + Bit] = Floats{(I & Bit ? b : a)[I | Bit]...};
  }
  if constexpr (2 * Bit < kLanes) swap_bits<2 * Bit>(all, lanes);
}

// Calls `use(i, vector)` with lane i of every `vector_of(lane)`.
INLINE void transpose(auto vector_of, auto use) {
  Floats all[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) all[i] = vector_of(i);
  swap_bits<1>(all, std::make_integer_sequence<int, kLanes>{});
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) use(i, all[i]);
}

INLINE auto sum_of(auto v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}
INLINE auto max_of(auto v) {
  return reduce(v, [](auto a, auto b) { return max(a, b); });
}
INLINE auto min_of(auto v) { return -max_of(-v); }
INLINE Floats floats_of(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats abs(Floats x) { return Floats(Bits(x) & 0x7FFFFFFF); }

// A vector of bytes, each widened to its lane.
INLINE Ints load_lanes(const uint8_t* from) {
#if SAPWOOD_VECTOR_BITS == 512
  return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif SAPWOOD_VECTOR_BITS == 256
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#elif defined(SAPWOOD_NEON)
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
#else
  return __builtin_convertvector(load<Vector<uint8_t> >(from), Ints);
#endif
}

// Of each byte, `width` bits from `first` on. They land at bit `to`.
INLINE Bytes bits_of(Bytes x, int first, int width, int to = 0) {
  const uint8_t mask = ((1 << width) - 1) << to;
#ifdef SAPWOOD_NEON
  const Bytes lanes = x;
#else
  const Bits lanes = Bits(x);  // x86 cannot shift bytes
#endif
  return Bytes(first < to ? lanes << (to - first) : lanes >> (first - to)) & mask;
}

// Each byte, from 0 to 15, becomes that entry.
INLINE Bytes look_up(const uint8_t (&table)[16], Bytes codes) {
  Bits entries;
  for (int i = 0; i < kLanes; ++i) entries[i] = load<uint32_t>(table + i % 4 * 4);
#if SAPWOOD_VECTOR_BITS == 512
  return Bytes(_mm512_shuffle_epi8(__m512i(entries), __m512i(codes)));
#elif SAPWOOD_VECTOR_BITS == 256
  return Bytes(_mm256_shuffle_epi8(__m256i(entries), __m256i(codes)));
#elif defined(SAPWOOD_NEON)
  return vqtbl1q_u8(Bytes(entries), codes);
#else
  for (int i = 0; i < 16; ++i) codes[i] = Bytes(entries)[codes[i] & 15];
  return codes;
#endif
}

// Adding this leaves the nearest integer in a float's low bits, for magnitudes under 2^22.
constexpr float kRounder = 0x1.8p23f;

INLINE Ints nearest(Floats x) { return Ints(x + kRounder) - Ints(splat(kRounder)); }

constexpr float kLog2E = 1.44269504f;

// 2^x for x up to 127, within two roundings or, if `Rough`, 3 parts in a million. It is 0 from -127
// down, and keeps NaN.
template <bool Rough = false>
INLINE Floats exp2(Floats x) {
  constexpr float kBiased = kRounder + 127;
  x = max(splat(-127), x);
  const Floats shifted = x + kBiased, f = x - (shifted - kBiased);
  const Floats power = Floats(Bits(shifted) << 23);
  if constexpr (Rough) {  // the quartic that errs least
    const Floats high = 0.240240986f + f * (5.59064276e-2f + f * 9.58285345e-3f);
    return (1 + f * (0.693124193f + f * high)) * power;
  }
  // The terms are ln(2)^n / n!, in pairs so that few steps wait for one another.
  const Floats square = f * f;
  const Floats high = 9.61812911e-3f + 1.33335581e-3f * f + 1.54035304e-4f * square;
  const Floats series =
      1 + 0.693147181f * f + (0.240226507f + 5.55041087e-2f * f + high * square) * square;
  return series * power;
}

// The 16-bit floats. Narrowing rounds to the nearest, and ties to even.

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
using Shorts = Vector<uint16_t>;

INLINE Floats load_floats(const float* from) { return load<Floats>(from); }
INLINE void store_floats(float* to, Floats x) { store(to, x); }

INLINE Floats load_floats(const BFloat* from) {
#ifdef SAPWOOD_NEON
  return Floats(vshll_n_u16(load<Shorts>(from), 16));
#else
  return Floats(__builtin_convertvector(load<Shorts>(from), Bits) << 16);
#endif
}

INLINE void store_floats(BFloat* to, Floats x) {
  const Bits bits = Bits(x), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  store(to, __builtin_convertvector(x == x ? rounded : Bits{} + 0x7FC0, Shorts));
}

INLINE Floats load_floats(const Half* from) {
#if SAPWOOD_VECTOR_BITS == 512
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif SAPWOOD_VECTOR_BITS == 256
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(SAPWOOD_NEON)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const Bits bits = __builtin_convertvector(load<Shorts>(from), Bits), size = bits & 0x7FFF;
  const Bits finite = Bits(Floats(size << 13) * 0x1p112f);  // moves the exponent's bias
  return Floats((size < 0x7C00 ? finite : finite | 0x7F800000) | (bits & 0x8000) << 16);
#endif
}

INLINE void store_floats(Half* to, Floats x) {
#if SAPWOOD_VECTOR_BITS == 512
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif SAPWOOD_VECTOR_BITS == 256
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(SAPWOOD_NEON)
  store(to, vcvt_f16_f32(x));
#else
  const Floats size = min(splat(0x1p16f), abs(x));  // which becomes infinity
  const Bits bits = Bits(size);
  const Bits normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  const Bits narrow = size < 0x1p-14f ? Bits(nearest(size * 0x1p24f)) : normal;
  const Bits sign = Bits(x) >> 16 & 0x8000;
  store(to, __builtin_convertvector(x == x ? narrow | sign : Bits{} + 0x7E00, Shorts));
#endif
}

// These touch no more than `count` elements. Lanes beyond them load as zero.

template <class T>
INLINE Floats load_floats(const T* from, int count) {
  if (count >= kLanes) [[likely]]
    return load_floats(from);
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return load_floats(padded);
}

template <class T>
INLINE void store_floats(T* to, Floats x, int count) {
  if (count >= kLanes) [[likely]]
    return store_floats(to, x);
  T padded[kLanes];
  store_floats(padded, x);
  if (count > 0) std::memcpy(to, padded, count * sizeof(T));
}

// Calls `use` with a value of the C++ type that `type` names.
INLINE auto with_type(Type type, auto use) {
  if (type == Type::bfloat16) return use(BFloat{});
  if (type == Type::float16) return use(Half{});
  return use(float{});
}

INLINE Floats load_floats(Values from, size_t at, int count) {
  return with_type(from.type, [&]<class T>(T) {
    return load_floats(static_cast<const T*>(from.data) + at, count);
  });
}

}  // namespace
}  // namespace sapwood
