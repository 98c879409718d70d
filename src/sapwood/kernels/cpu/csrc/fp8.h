// The 8-bit floats. They are read by way of float16, which holds every one of them exactly.
#pragma once

#include "products.h"

namespace sapwood {
namespace {

enum class E4M3 : uint8_t {};
enum class E5M2 : uint8_t {};

template <class T>
concept Fp8 = std::is_same_v<T, E4M3> || std::is_same_v<T, E5M2>;

// What 1 stands for after `widen`, which keeps an exponent's bits but not its bias.
template <class T>
constexpr float kWidenedUnit = std::is_same_v<T, E4M3> ? 256 : 1;

// Two vectors' worth of bytes, with their signs extended.
INLINE Words load_widened(const void* bytes) {
#if SAPWOOD_VECTOR_BITS == 512
  return Words(_mm512_cvtepi8_epi16(load<__m256i>(bytes)));
#elif SAPWOOD_VECTOR_BITS == 256
  return Words(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
#elif defined(SAPWOOD_NEON)
  return vmovl_s8(load<int8x8_t>(bytes));
#else
  return __builtin_convertvector(load<Vector<int8_t, 2 * kLanes> >(bytes), Words);
#endif
}

// Two vectors' worth. E4M3's NaN comes out as the number that its bits suggest.
template <Fp8 T>
INLINE void widen(const T* from, Half* to) {
  const auto bits = Vector<uint16_t, 2 * kLanes>(load_widened(from));
  store(to, std::is_same_v<T, E4M3> ? bits << 7 & 0xBFFF : bits << 8);
}

// Rounds to the nearest, and ties to even. What is too large becomes the largest finite number.
template <Fp8 T>
[[gnu::noinline]] void store_floats(T* to, Floats x) {
  constexpr bool kFine = std::is_same_v<T, E4M3>;
  constexpr int kDropped = kFine ? 20 : 21, kBias = kFine ? 7 : 15;
  constexpr float kLeastNormal = 2.f / (1 << kBias), kUnits = (1 << (23 - kDropped)) / kLeastNormal;
  const Floats size = min(splat(kFine ? 448 : 57344), abs(x));
  const Bits bits = Bits(size) - ((127 - kBias) << 23);
  const Bits normal = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const Bits narrow = size < kLeastNormal ? Bits(nearest(size * kUnits)) : normal;
  const Bits byte = x == x ? narrow | (Bits(x) >> 24 & 0x80) : Bits{} + 0x7F;
  store(to, __builtin_convertvector(byte, Vector<uint8_t>));
}

// `with_type`, for the types that a cache may have.
INLINE void with_cache_type(Type type, auto use) {
  if (type == Type::fp8_e4m3) return use(E4M3{});
  if (type == Type::fp8_e5m2) return use(E5M2{});
  with_type(type, use);
}

}  // namespace
}  // namespace sapwood
