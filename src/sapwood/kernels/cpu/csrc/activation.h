// The functions between an MLP's two products.
#pragma once

#include "simd.h"

namespace sapwood {
namespace {

// x times the sigmoid of z.
INLINE Floats times_sigmoid(Floats x, Floats z) {
  return x / (1 + exp2(min(splat(127), z * -kLog2E)));
}

// The normal distribution's share below x, within 1e-7: Abramowitz and Stegun's 26.2.17.
INLINE Floats normal_share(Floats x) {
  const Floats t = 1 / (1 + 0.2316419f * abs(x));
  const Floats high = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
  const Floats series = t * (0.319381530f + t * (-0.356563782f + t * high));
  const Floats tail = 0.398942280f * series * exp2(x * x * (-0.5f * kLog2E));
  return x < 0 ? tail : 1 - tail;
}

// The activation of x, times `up`.
INLINE Floats activate(Activation activation, Floats x, Floats up) {
  if (activation == Activation::silu) return times_sigmoid(x * up, x);
  if (activation == Activation::gelu) return x * up * normal_share(x);
  if (activation == Activation::relu2) return max(Floats{}, x) * x * up;
  if (activation == Activation::clamped_silu) {
    const Floats gate = min(splat(7), x);
    return times_sigmoid(gate * (min(splat(7), max(splat(-7), up)) + 1), 1.702f * gate);
  }
  // (1 + tanh(z)) / 2 is the sigmoid of 2 z.
  return times_sigmoid(x * up, 1.595769122f * (x + 0.044715f * x * x * x));
}

}  // namespace
}  // namespace sapwood
