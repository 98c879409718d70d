// Products on Intel's matrix unit, whose operands are laid out as AVX-512's already are.
#pragma once

#include "groups.h"

namespace sapwood {
namespace {

// Registers 0 to 3 hold the sums, 4 and 5 a line of 16 rows each, and 6 and 7 a panel's two halves.
template <class Base>
struct Amx : Base {
  static constexpr int kTileRows = 32;
};

struct alignas(64) AmxShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// Another library may have reshaped this thread's registers, and asking is cheaper than setting.
INLINE void shape_registers() {
  static constexpr AmxShapes shapes;
  AmxShapes current;
  asm volatile("" : : "r"(&current) : "memory");  // GCC's intrinsics understate what they touch
  _tile_storeconfig(&current);
  asm volatile("" : : "r"(&current), "r"(&shapes) : "memory");
  if (std::memcmp(&current, &shapes, sizeof shapes)) _tile_loadconfig(&shapes);
}

// sums = x @ w, over some lines. Rows past the last hold whatever the scratch space did, and nobody
// reads their sums.
template <class D>
INLINE void multiply_lines(int rows, typename D::Sum (*sums)[2], const Line* x,
                           const typename D::Weight* w, int lines, Prefetch& prefetch) {
  constexpr int kStepBytes = D::kStepWeights * sizeof *w;
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (; lines > 0; --lines, x += D::kTileRows, w += kLineSteps * D::kStepWeights) {
    for (int i = 0; i < kLineSteps * kStepBytes / kLineBytes; ++i) prefetch.next();
    _tile_loadd(4, x, kLineBytes);
    _tile_loadd(6, w, kStepBytes);
    _tile_loadd(7, w + D::kStepWeights / 2, kStepBytes);
    if constexpr (D::kGroup) {
      _tile_dpbsud(0, 4, 6);
      _tile_dpbsud(1, 4, 7);
    } else {
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
    }
    if (rows <= 16) continue;
    _tile_loadd(5, x + 16, kLineBytes);
    if constexpr (D::kGroup) {
      _tile_dpbsud(2, 5, 6);
      _tile_dpbsud(3, 5, 7);
    } else {
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  }
  _tile_stored(0, &sums[0][0], sizeof *sums);
  _tile_stored(1, &sums[0][1], sizeof *sums);
  if (rows > 16) {
    _tile_stored(2, &sums[16][0], sizeof *sums);
    _tile_stored(3, &sums[16][1], sizeof *sums);
  }
  asm volatile("" : : "r"(sums) : "memory");
}

template <class Base>
void multiply_tile(Amx<Base>, int rows, Floats (*out)[2], Line* x, auto* scales, const auto* w,
                   int inputs, Prefetch prefetch) {
  using D = Amx<Base>;
  shape_registers();
  if constexpr (!D::kGroup) {
    multiply_lines<D>(rows, out, x, w, inputs / kLineInputs<D>, prefetch);
  } else {
    std::memset(out, 0, rows * sizeof *out);
    for (; inputs > 0; inputs -= D::kGroup) {
      Ints sums[D::kTileRows][2];
      const int lines = min(D::kGroup, inputs) / kLineInputs<D>;
      multiply_lines<D>(rows, sums, x, w, lines, prefetch);
      for (int row = 0; row < rows; ++row) {
        for (int half = 0; half < 2; ++half) {
          const Ints sum = sums[row][half] + scales[row].offset;
          out[row][half] += floats_of(sum) * scales[row].scale;
        }
      }
      x += lines * D::kTileRows, scales += D::kTileRows, w += D::kGroup * kPanelWidth;
    }
  }
}

}  // namespace
}  // namespace sapwood
