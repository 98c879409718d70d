// The instructions that multiply. Each lane of a sum is one output, and each lane of the weights
// holds that output's share of a *step*: one float, two 16-bit numbers, or four bytes.
//
//   add_products(sum, x, w)     with a step's activations in every lane of `x`
//   add_step(sum, x, step, w)   with those of one step of the many that lie at `x`
//
// x86 takes a weight's byte as unsigned, and Arm as signed. Without VNNI, x86 adds bytes' products
// in 16-bit lanes. Each of those sums a *set*: the first or the last two inputs of some steps.
#pragma once

#include "simd.h"

namespace sapwood {
namespace {

using Words = Vector<int16_t, 2 * kLanes>;
using Sets = Vector<uint16_t, 2 * kLanes>;

// Not where tests emulate the wider registers.
#if SAPWOOD_VECTOR_BITS == 256 || defined(__AVX512F__)
#define SAPWOOD_X86_ASM
#endif

// Without this the compiler regroups a run of additions, and runs out of registers.
INLINE auto in_order(auto sum) {
#ifdef SAPWOOD_X86_ASM
  asm volatile("" : "+v"(sum));
#endif
  return sum;
}

#if defined(SAPWOOD_NEON)

constexpr bool kSignedBytes = true, kSumsInSets = false;

// These read only one lane of `x`, so one load serves four steps.

template <int Lane = 0>
INLINE Floats add_products(Floats sum, Bits x, Floats w) {
  return vfmaq_laneq_f32(sum, w, Floats(x), Lane);
}

// From the order in memory to the one that `add_products` takes: here, the first inputs first.
INLINE Words arrange_pairs(Words w) {
  constexpr Bytes kOrder = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  return Words(vqtbl1q_u8(Bytes(w), kOrder));
}

template <int Lane = 0>
INLINE Ints add_products(Ints sum, Bits x, Words w) {
  sum = vmlal_laneq_s16(sum, vget_low_s16(w), Words(x), 2 * Lane);
  return vmlal_high_laneq_s16(sum, w, Words(x), 2 * Lane + 1);
}

template <int Lane = 0>
INLINE Ints add_products(Ints sum, Bits x, Bytes w) {
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_laneq_s32(sum, int8x16_t(w), int8x16_t(x), Lane);
#else
  // Activations stop at -127, so two products fit 16 bits.
  const auto inputs = int8x16_t(vdupq_laneq_u32(x, Lane)), weights = int8x16_t(w);
  const Words low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
  return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(weights, inputs)));
#endif
}

// `step` must be known once loops are unrolled.
INLINE auto add_step(auto sum, const std::byte* x, int step, auto w) {
  const Bits steps = load<Bits>(x + step / 4 * sizeof(Bits));
  if (step % 4 == 0) return add_products<0>(sum, steps, w);
  if (step % 4 == 1) return add_products<1>(sum, steps, w);
  if (step % 4 == 2) return add_products<2>(sum, steps, w);
  return add_products<3>(sum, steps, w);
}

#else

constexpr bool kSignedBytes = false;
#ifdef SAPWOOD_VNNI
constexpr bool kSumsInSets = false;
#else
constexpr bool kSumsInSets = true;
#endif

INLINE Floats add_products(Floats sum, Bits x, Floats w) {
#ifdef SAPWOOD_X86_ASM
  // A tile fills the registers. Left to choose, the compiler moves sums about and spills some.
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
  return sum;
#else
  return sum + Floats(x) * w;
#endif
}

INLINE Words arrange_pairs(Words w) { return w; }

// Each lane's two products, added.
INLINE Ints multiply_pairs(Bits x, Words w) {
#if SAPWOOD_VECTOR_BITS == 512
  return Ints(_mm512_madd_epi16(__m512i(x), __m512i(w)));
#elif SAPWOOD_VECTOR_BITS == 256
  return Ints(_mm256_madd_epi16(__m256i(x), __m256i(w)));
#else
  const auto low = [](auto pairs) { return Ints(Bits(pairs) << 16) >> 16; };
  return low(x) * low(w) + (Ints(x) >> 16) * (Ints(w) >> 16);
#endif
}

INLINE Ints add_products(Ints sum, Bits x, Words w) {
#ifdef SAPWOOD_VNNI
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(x), __m512i(w)));
#elif SAPWOOD_VECTOR_BITS == 256
  Ints pairs;  // as for floats
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=x"(pairs) : "x"(x), "x"(w));
  return sum;
#else
  return in_order(Ints(Bits(sum) + Bits(multiply_pairs(x, w))));
#endif
}

#ifdef SAPWOOD_VNNI

INLINE Ints add_products(Ints sum, Bits x, Bytes w) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}

// Every level with VNNI has BF16 too.
INLINE Floats add_products(Floats sum, Bits x, Words w) {
#ifdef __clang__  // whose version 16 crashes on the intrinsic
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
  return sum;
#else
  return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(w));
#endif
}

#else

// The sum of a pair saturates, and that of a set wraps.
INLINE Sets add_products(Sets sum, Bits x, Bytes w) {
#if SAPWOOD_VECTOR_BITS == 512
  return in_order(sum + Sets(_mm512_maddubs_epi16(__m512i(w), __m512i(x))));
#elif SAPWOOD_VECTOR_BITS == 256
  return in_order(sum + Sets(_mm256_maddubs_epi16(__m256i(w), __m256i(x))));
#else
  return sum + (Sets(w) & 255) * Sets(Words(x << 8) >> 8) + (Sets(w) >> 8) * Sets(Words(x) >> 8);
#endif
}

// Each lane's two sets, added with the two 16-bit factors.
INLINE Ints widen_sums(Sets sums, Bits factors) { return multiply_pairs(factors, Words(sums)); }

#endif

INLINE auto add_step(auto sum, const std::byte* x, int step, auto w) {
  return add_products(sum, broadcast(x + 4 * step), w);
}

#endif

using ByteSum = std::conditional_t<kSumsInSets, Sets, Ints>;

constexpr Bits kOnce = Bits{} + 0x10001;  // as factors

// Whole sums have no sets, and so take no factors.
INLINE Ints widen_sums(Ints sums, Bits) { return sums; }

// total + sums x scales x multiples, where the sums and the last two's product fit 16 bits. With
// sets, the last two hold a number for each.
INLINE Ints add_scaled(Ints total, ByteSum sums, Ints scales, Bits multiples) {
#ifdef SAPWOOD_NEON
  return Ints(Bits(total) + Bits(sums) * (Bits(scales) * multiples));
#else
  const Words factors = Words(Sets(scales) * Sets(multiples));
  if (!kSumsInSets) return add_products(total, Bits(sums), factors);
  return in_order(Ints(Bits(total) + Bits(multiply_pairs(Bits(sums), factors))));
#endif
}

INLINE Floats multiply_add(Floats sum, Floats x, Floats w) {
#ifdef SAPWOOD_NEON
  return vfmaq_f32(sum, x, w);
#else
  return add_products(sum, Bits(x), w);
#endif
}

}  // namespace
}  // namespace sapwood
