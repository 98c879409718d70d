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
//   load(w, half)    the step's weights for one of the two vectors, as products.h takes them
#pragma once

#include "fp8.h"

namespace sapwood {
namespace {

constexpr int kPanelWidth = 2 * kLanes;

// Two sums for each row, and a few operands, fill the registers. Arm's rows take a third each.
#ifdef SAPWOOD_NEON
constexpr int kRegisterRows = 8;
#else
constexpr int kRegisterRows = SAPWOOD_VECTOR_BITS == 512 ? 12 : 6;
#endif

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
  static constexpr int kTileRows = kRegisterRows;

  static constexpr int place(int input, int output) {
    return input / kDepth * kStepWeights + output * kDepth + input % kDepth;
  }
  INLINE static void store_inputs(In* to, Floats x) { store_floats(to, x); }
};

// Float32 arithmetic on weights of any float type.
template <class T>
struct FloatDot : Dot<T, float, Floats> {
  INLINE static Floats load(const T* w, int half) { return load_floats(w + half * kLanes); }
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
};

// Int8 weights widened to meet 16-bit activations. A group's sum just fits: 512 x 128 x 32767.
struct Int16Dot : Dot<int8_t, int16_t, Ints, 512> {
  INLINE static Words load(const int8_t* w, int half) {
    return arrange_pairs(load_widened(w + half * 2 * kLanes));
  }
};

// Both sides have 16 bits, which AVX2 multiplies twice as fast as floats. No sum overflows, since
// it is at most the product of two vectors' lengths, and each group is scaled to a length that
// keeps that within 31 bits. That leaves a usual number 11 bits or so, as float16 does.
struct WordDot : Dot<int16_t, int16_t, Ints, 512> {
  static constexpr float kInputLength = 32750;  // rounding adds under 12. See matrices.py too.
  // Squares vanish below this, and the true length must not be over what is taken.
  static constexpr float kLeastLength = 0x1p-50f;

  INLINE static Words load(const int16_t* w, int half) {
    return arrange_pairs(sapwood::load<Words>(w + half * 2 * kLanes));
  }
};

#ifdef SAPWOOD_VNNI

struct BFloatDot : Dot<BFloat, BFloat, Floats> {
#ifdef __AVX512BF16__
  // This takes subnormals as 0, and so does the product.
  INLINE static void store_inputs(BFloat* to, Floats x) { store(to, _mm512_cvtneps_pbh(x)); }
#endif
  INLINE static Words load(const BFloat* w, int half) {
    return sapwood::load<Words>(w + half * 2 * kLanes);
  }
};

#else

using BFloatDot = FloatDot<BFloat>;

#endif

#if SAPWOOD_VECTOR_BITS > 128 || defined(__ARM_FEATURE_DOTPROD)

// Unsigned weights are stored 128 too high. Groups are small because a few of a model's
// activations are far larger than the rest, unless each set has a scale too: see groups.h.
struct Int8Dot : Dot<std::conditional_t<kSignedBytes, int8_t, uint8_t>, int8_t, Ints,
                     kSumsInSets ? 512 : 128> {
#ifdef SAPWOOD_VNNI
  // A group is short, so the float sums must stay in registers beside the integer ones.
  static constexpr int kTileRows = 6;
#endif
  static constexpr int kWeightOffset = kSignedBytes ? 0 : 128;

  INLINE static Bytes load(const Weight* w, int half) {
    return sapwood::load<Bytes>(w + half * 4 * kLanes);
  }
};

#else

// These levels multiply bytes no faster than 16-bit words, so coarser activations would gain
// nothing.
using Int8Dot = Int16Dot;

#endif

// The fastest way to multiply by floats of type `T`.
template <class T>
using DotFor = std::conditional_t<std::is_same_v<T, BFloat>, BFloatDot, FloatDot<T>>;

}  // namespace
}  // namespace sapwood
