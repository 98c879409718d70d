// The RMS norm, applied as a row is read.
#pragma once

#include "simd.h"

namespace sapwood {
namespace {

class NormedRow {
 public:
  // A norm without a weight leaves the row as it is.
  NormedRow(const float* x, int width, const Norm& norm) : x_(x), width_(width), norm_(norm) {
    if (!norm.weight.data) return;
    Floats squares{};
    for (int i = 0; i < width; i += kLanes) {
      const Floats v = load_floats(x + i, width - i);
      squares += v * v;
    }
    factor_ = 1 / std::sqrt(sum_of(squares) / width + norm.eps);
  }

  // The vector that starts at `i`, with zeros past the row's end.
  INLINE Floats at(int i) const {
    const Floats v = load_floats(x_ + i, width_ - i);
    return norm_.weight.data ? v * factor_ * load_floats(norm_.weight, i, width_ - i) : v;
  }

 private:
  const float* x_;
  int width_;
  Norm norm_;
  float factor_ = 1;
};

void norm(Pool& pool, const float* x, int rows, int width, const Norm& norm, float* out) {
  pool.run(rows, [&](size_t row) {
    const NormedRow normed(x + row * width, width, norm);
    for (int i = 0; i < width; i += kLanes) {
      store_floats(out + row * width + i, normed.at(i), width - i);
    }
  });
}

}  // namespace
}  // namespace sapwood
