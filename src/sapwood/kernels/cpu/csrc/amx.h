// Bfloat16 products on Intel's matrix unit, whose operands are laid out as AVX-512's already are.
#pragma once

#include "groups.h"

namespace sapwood {
namespace {

// Registers 0 to 3 hold the sums, 4 and 5 a line of 16 rows each, and 6 and 7 a panel's two halves.
struct AmxDot : BFloatDot {
  static constexpr int kTileRows = 32;
};

struct alignas(64) AmxShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// Rows past the last hold whatever the scratch space did, and nobody reads their sums.
void multiply_tile(AmxDot, int rows, Floats (*out)[2], Line* x, GroupScale<AmxDot>*,
                   const BFloat* w, int inputs, Prefetch prefetch) {
  // Another library may have reshaped this thread's registers, and asking is cheaper than setting.
  static constexpr AmxShapes shapes;
  AmxShapes current;
  asm volatile("" : : "r"(&current) : "memory");  // GCC's intrinsics understate what they touch
  _tile_storeconfig(&current);
  asm volatile("" : : "r"(&current), "r"(&shapes) : "memory");
  if (std::memcmp(&current, &shapes, sizeof shapes)) _tile_loadconfig(&shapes);

  constexpr int kStepBytes = AmxDot::kStepWeights * sizeof(BFloat);
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (; inputs > 0; inputs -= kLineInputs<AmxDot>) {
    for (int i = 0; i < kLineSteps * kStepBytes / kLineBytes; ++i) prefetch.next();
    _tile_loadd(4, x, kLineBytes);
    _tile_loadd(6, w, kStepBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, w + 2 * kLanes, kStepBytes);
    _tile_dpbf16ps(1, 4, 7);
    if (rows > 16) {
      _tile_loadd(5, x + 16, kLineBytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    x += AmxDot::kTileRows, w += kLineSteps * AmxDot::kStepWeights;
  }
  _tile_stored(0, &out[0][0], sizeof *out);
  _tile_stored(1, &out[0][1], sizeof *out);
  if (rows > 16) {
    _tile_stored(2, &out[16][0], sizeof *out);
    _tile_stored(3, &out[16][1], sizeof *out);
  }
  asm volatile("" : : "r"(out) : "memory");
}

}  // namespace
}  // namespace sapwood
