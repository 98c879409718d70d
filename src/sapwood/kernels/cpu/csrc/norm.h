// The RMS norm and the layer norm, applied as a row is read.
#pragma once

#include "simd.h"

namespace sapwood {
namespace {

class NormedRow {
 public:
  // A norm without a weight leaves the row as it is. Its weights start at `first_weight`.
  NormedRow(const float* x, int width, const Norm& norm, int first_weight = 0)
      : x_(x), width_(width), first_weight_(first_weight), norm_(norm) {
    if (!norm.weight.data) return;
    if (norm.centered) {
      Floats sums{};
      for (int i = 0; i < width; i += kLanes) sums += load_floats(x + i, width - i);
      mean_ = sum_of(sums) / width;
    }
    Floats squares{};
    for (int i = 0; i < width; i += kLanes) {
      const Floats v = deviations(i);
      squares += v * v;
    }
    factor_ = 1 / std::sqrt(sum_of(squares) / width + norm.eps);
  }

  // The vector that starts at `i`, with zeros past the row's end.
  INLINE Floats at(int i) const {
    const Floats v = deviations(i);
    if (!norm_.weight.data) return v;
    const Floats y = v * factor_ * load_floats(norm_.weight, first_weight_ + i, width_ - i);
    return norm_.bias.data ? y + load_floats(norm_.bias, i, width_ - i) : y;
  }

  // Every vector below `count`. The usual norms get loops that decide nothing.
  void write(Floats* out, int count) const {
    int i = 0;
    if (!norm_.centered && !norm_.bias.data) {
      const int whole = width_ / kLanes, first = first_weight_;
      const float *const x = x_, factor = factor_;
      with_type(norm_.weight.type, [&]<class T>(T) {
        const T* weight = static_cast<const T*>(norm_.weight.data);
        for (; !weight && i < whole; ++i) out[i] = load_floats(x + i * kLanes);
        for (; i < whole; ++i) {
          const Floats own = load_floats(weight + first + i * kLanes);
          out[i] = load_floats(x + i * kLanes) * factor * own;
        }
      });
    }
    for (; i < count / kLanes; ++i) out[i] = at(i * kLanes);
  }

 private:
  INLINE Floats deviations(int i) const {
    const Floats v = load_floats(x_ + i, width_ - i);
    if (!norm_.centered) return v;
    return lane_numbers() < width_ - i ? v - mean_ : v;
  }

  const float* x_;
  int width_, first_weight_;
  Norm norm_;
  float mean_ = 0, factor_ = 1;
};

void norm(Pool& pool, const float* x, int rows, int width, const Norm& norm, float* out,
          bool adds) {
  pool.run(rows, [&](size_t row) {
    const NormedRow normed(x + row * width, width, norm);
    for (int i = 0; i < width; i += kLanes) {
      float* to = out + row * width + i;
      store_floats(to, adds ? normed.at(i) + load_floats(to, width - i) : normed.at(i), width - i);
    }
  });
}

void post_norm(Pool& pool, const float* x, int rows, int width, const Norm& norm, float* residual) {
  pool.run(rows, [&](size_t row) {
    float* sums = residual + row * width;
    for (int i = 0; i < width; i += kLanes) {
      const Floats added = load_floats(x + row * width + i, width - i);
      store_floats(sums + i, load_floats(sums + i, width - i) + added, width - i);
    }
    const NormedRow normed(sums, width, norm);
    for (int i = 0; i < width; i += kLanes) store_floats(sums + i, normed.at(i), width - i);
  });
}

}  // namespace
}  // namespace sapwood
