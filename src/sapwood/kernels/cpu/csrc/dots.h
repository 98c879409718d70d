// The ways to multiply: one small struct for each pair of weight and activation types.
//
// A matrix is cut into panels of two vectors' worth of outputs. A step takes one 32-bit word of a
// row's activations, which holds `kDepth` inputs, and multiplies it into both vectors:
//
//   Weight, Input    the stored types
//   kDepth           inputs in a step
//   kGroup           inputs that share an activation scale; 0 for floats, which have none
//   kScales          which weights share a scale
//   place(in, out)   where a weight lies in its panel
//   load(w, half)    the step's weights for one of the two vectors
//   add(sum, x, w)   the step itself
#pragma once

#include "fp8.h"

namespace sapwood {
namespace {

constexpr int kPanelWidth = 2 * kLanes;

// Of weights. The last two are fp4.h's and coded.h's.
enum class Scales { none, by_output, by_group, by_byte, coded };

template <class W, class In, class S, int Group = 0>
struct Dot {
  using Weight = W;
  using Input = In;
  using Sum = S;
  static constexpr int kDepth = 4 / sizeof(In);
  static constexpr int kGroup = Group;
  static constexpr Scales kScales = Group ? Scales::by_output : Scales::none;
  static constexpr int kInputsEach = 1;  // in a `Weight`
  static constexpr int kWeightOffset = 0;
  static constexpr int kStepWeights = kDepth * kPanelWidth;
  // Two sums for each row, and a few operands, fill the registers.
  static constexpr int kTileRows = SAPWOOD_VECTOR_BITS == 512 ? 12 : 6;

  static constexpr int place(int input, int output) {
    return input / kDepth * kStepWeights + output * kDepth + input % kDepth;
  }
  INLINE static void store_inputs(In* to, Floats x) { store_floats(to, x); }
};

INLINE Floats multiply_add(Floats sum, Floats x, Floats w) {
#if SAPWOOD_VECTOR_BITS == 256
  // A tile needs all 16 registers. Left to choose, the compiler moves sums about and spills some.
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
  return sum;
#else
  return sum + x * w;
#endif
}

// Float32 arithmetic on weights of any float type.
template <class T>
struct FloatDot : Dot<T, float, Floats> {
  INLINE static Floats load(const T* w, int half) { return load_floats(w + half * kLanes); }
  INLINE static Floats add(Floats sum, Bits x, Floats w) { return multiply_add(sum, Floats(x), w); }
};

// Each word holds a weight of both vectors, so that widening costs one shift or one mask.
template <>
struct FloatDot<BFloat> : Dot<BFloat, float, Floats> {
  static constexpr int place(int input, int output) {
    return input * kPanelWidth + output % kLanes * 2 + output / kLanes;
  }
  INLINE static Floats load(const BFloat* w, int half) {
    const Bits words = sapwood::load<Bits>(w);
    if (half == 0) return Floats(words << 16);
    static constexpr Bits kMask = Bits{} + 0xFFFF0000;
#if SAPWOOD_VECTOR_BITS == 256
    Floats high;  // no register can be spared for the mask
    asm("vpand %2, %1, %0" : "=x"(high) : "x"(words), "m"(kMask));
    return high;
#else
    return Floats(words & kMask);
#endif
  }
  INLINE static Floats add(Floats sum, Bits x, Floats w) { return multiply_add(sum, Floats(x), w); }
};

// Int8 weights widened to meet 16-bit activations. A group's sum just fits: 512 x 128 x 32767.
struct Int16Dot : Dot<int8_t, int16_t, Ints, 512> {
  INLINE static Ints load(const int8_t* w, int half) {
    return Ints(load_widened(w + half * 2 * kLanes));
  }

  INLINE static Ints add(Ints sum, Bits x, Ints w) {
#if SAPWOOD_VECTOR_BITS == 512
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(x), __m512i(w)));
#elif SAPWOOD_VECTOR_BITS == 256
    sum += Ints(_mm256_madd_epi16(__m256i(x), __m256i(w)));
    asm("" : "+x"(sum));  // or the compiler regroups the additions, and runs out of registers
    return sum;
#else
    const auto low = [](auto pairs) { return Ints(Bits(pairs) << 16) >> 16; };
    return sum + low(x) * low(w) + (Ints(x) >> 16) * (w >> 16);
#endif
  }
};

// Both sides have 16 bits, which AVX2 multiplies twice as fast as floats. No sum overflows, since
// it is at most the product of two vectors' lengths, and each group is scaled to a length that
// keeps that within 31 bits. That leaves a usual number 11 bits or so, as float16 does.
struct WordDot : Dot<int16_t, int16_t, Ints, 512> {
  static constexpr float kInputLength = 32750;  // rounding adds under 12. See matrices.py too.

  INLINE static Ints load(const int16_t* w, int half) {
    return sapwood::load<Ints>(w + half * 2 * kLanes);
  }
  INLINE static Ints add(Ints sum, Bits x, Ints w) { return Int16Dot::add(sum, x, w); }
};

#if SAPWOOD_VECTOR_BITS == 512

struct BFloatDot : Dot<BFloat, BFloat, Floats> {
#ifdef __AVX512BF16__
  // This takes subnormals as 0, and so does the product.
  INLINE static void store_inputs(BFloat* to, Floats x) { store(to, _mm512_cvtneps_pbh(x)); }
#endif
  INLINE static Bits load(const BFloat* w, int half) {
    return sapwood::load<Bits>(w + half * 2 * kLanes);
  }
  INLINE static Floats add(Floats sum, Bits x, Bits w) {
    return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(w));
  }
};

// The instruction wants one side unsigned, so weights are stored 128 too high. Groups are small
// because a few of a model's activations are far larger than the rest.
struct Int8Dot : Dot<uint8_t, int8_t, Ints, 128> {
  // A group is short, so the float sums must stay in registers beside the integer ones.
  static constexpr int kTileRows = 6;
  static constexpr int kWeightOffset = 128;

  INLINE static Bits load(const uint8_t* w, int half) {
    return sapwood::load<Bits>(w + half * 4 * kLanes);
  }
  INLINE static Ints add(Ints sum, Bits x, Bits w) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
  }
};

#elif SAPWOOD_VECTOR_BITS == 256

using BFloatDot = FloatDot<BFloat>;

// Stored as for AVX-512, but multiplied four steps at a time: see groups.h.
struct Int8Dot : Dot<uint8_t, int8_t, Ints, 512> {
  static constexpr int kWeightOffset = 128;
};

#else

using BFloatDot = FloatDot<BFloat>;
// Plain C++ multiplies bytes no faster than 16-bit words, so coarser activations would gain
// nothing.
using Int8Dot = Int16Dot;

#endif

// The fastest way to multiply by floats of type `T`.
template <class T>
using DotFor = std::conditional_t<std::is_same_v<T, BFloat>, BFloatDot, FloatDot<T>>;

}  // namespace
}  // namespace sapwood
