// The inner loop of every product, attention's included: a few rows times one panel.
#pragma once

#include "dots.h"

namespace sapwood {
namespace {

constexpr int kLineBytes = 64;
constexpr int kLineSteps = 16;

constexpr size_t whole_lines(size_t bytes) { return bytes + -bytes % kLineBytes; }

// A cache line of one row's activations. A tile is [lines][D::kTileRows] of these, so that the
// loop reaches every row at a fixed offset from one pointer.
struct alignas(kLineBytes) Line {
  std::byte bytes[kLineBytes];
};

// For so many vectors, in space that only ever grows.
inline Floats* make_room(std::vector<Line>& space, size_t vectors) {
  space.resize(max(space.size(), whole_lines(vectors * sizeof(Floats)) / kLineBytes));
  return reinterpret_cast<Floats*>(space.data());
}

template <class D>
constexpr int kLineInputs = kLineSteps * D::kDepth;

// Where an input lies, given the row's first line.
template <class D>
INLINE D::Input* input_at(Line* row, unsigned input) {
  Line& line = row[input / kLineInputs<D> * D::kTileRows];
  return reinterpret_cast<D::Input*>(line.bytes) + input % kLineInputs<D>;
}

// Memory to ask for early. It moves on by `stride` for each cache line of weights used.
struct Prefetch {
  const void* address;
  int stride = kLineBytes;

  INLINE void next() {
    __builtin_prefetch(address, 0, 2);  // to the second level: the first holds less than a panel
    address = static_cast<const std::byte*>(address) + stride;
  }
};

// Calls `visit(row, half)` for each of a tile's sums, unrolled so that they can stay in registers.
template <int Rows>
INLINE void for_each_sum(auto visit) {
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Rows; ++i) visit(i / 2, i % 2);
}

// sums += the four steps from byte `at` of each row's line, times `weights_of(step, half)`.
template <class Sum, int Rows>
INLINE void add_steps(Sum (&sums)[Rows][2], const Line* x, size_t at, auto weights_of) {
#pragma GCC unroll 4
  for (int step = 0; step < 4; ++step) {
    const auto low = weights_of(step, 0), high = weights_of(step, 1);
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      sums[row][0] = add_step(sums[row][0], x[row].bytes + at, step, low);
      sums[row][1] = add_step(sums[row][1], x[row].bytes + at, step, high);
    }
  }
}

// sums += x @ w. Each sum takes its terms in order, so a row's result never depends on the others.
template <class D, int Rows>
INLINE void multiply(typename D::Sum (&sums)[Rows][2], const Line* x, int steps,
                     const typename D::Weight* w, int step_stride, Prefetch& prefetch) {
  constexpr int kUnroll = 4;
  constexpr int kUnrollBytes = kUnroll * D::kStepWeights * sizeof(*w);
  for (; steps >= kLineSteps; steps -= kLineSteps, x += D::kTileRows) {
#pragma GCC unroll 1
    for (int first = 0; first < kLineSteps; first += kUnroll) {
      for (int i = 0; i < ceil_div(kUnrollBytes, kLineBytes); ++i) prefetch.next();
      add_steps(sums, x, 4 * first,
                [&](int step, int half) { return D::load(w + step * step_stride, half); });
      w += kUnroll * step_stride;
    }
  }
#pragma GCC unroll 1
  for (int step = 0; step < steps; ++step, w += step_stride) {
    const auto low = D::load(w, 0), high = D::load(w, 1);
    for_each_sum<Rows>([&](int row, int half) {
      const Bits inputs = broadcast(x[row].bytes + 4 * step);
      sums[row][half] = add_products(sums[row][half], inputs, half ? high : low);
    });
  }
}

// Calls `use.operator()<rows>()`, for `rows` from 1 to `Max`.
template <int Max>
INLINE void with_rows(int rows, auto use) {
  if constexpr (Max > 1) {
    if (rows < Max) return with_rows<Max - 1>(rows, use);
  }
  use.template operator()<Max>();
}

}  // namespace
}  // namespace sapwood
