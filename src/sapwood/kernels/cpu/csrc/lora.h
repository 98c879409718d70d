// What each token's adapter adds to a product. The adapters are read where they lie, unpacked.
#pragma once

#include "simd.h"

namespace sapwood {
namespace {

constexpr int kDotsAtOnce = 4;  // so that few steps wait for one another
constexpr int kUpTaskOutputs = 256, kUpTaskRows = 16;

// out[i] = x · (row i of `weights`), for `count` rows of which `width` numbers are read.
template <class T>
INLINE void dot_rows(const float* x, const T* weights, size_t stride, int width, int count,
                     float* out) {
  for (int first = 0; first < count; first += kDotsAtOnce) {
    Floats sums[kDotsAtOnce] = {};
    for (int i = 0; i < width; i += kLanes) {
      const Floats inputs = load_floats(x + i, width - i);
      for (int j = 0; j < kDotsAtOnce; ++j) {
        sums[j] +=
            inputs * load_floats(weights + min(first + j, count - 1) * stride + i, width - i);
      }
    }
    for (int j = 0; j < min(kDotsAtOnce, count - first); ++j) out[first + j] = sum_of(sums[j]);
  }
}

template <class T>
void update_with(Pool& pool, const LowRank& step) {
  const size_t rank = step.rank, outputs = step.first_outputs[step.parts];
  const auto rank_of = [&](const AdaptedRow& row) {
    return min(ceil_div(row.rank, kLanes) * kLanes, step.rank);
  };
  pool.run(step.num_rows * step.parts, [&](size_t task) {
    const AdaptedRow& row = step.rows[task / step.parts];
    if (!row.rank) return;
    const T* down = static_cast<const T*>(step.down);
    down += (row.index * step.parts + task % step.parts) * rank * step.inputs;
    dot_rows(row.x, down, step.inputs, step.inputs, rank_of(row), step.low + task * rank);
  });
  const int num_runs = ceil_div(outputs, kUpTaskOutputs);
  pool.run(num_runs * ceil_div(step.num_rows, kUpTaskRows), [&](int task) {
    const int first = task % num_runs * kUpTaskOutputs, first_row = task / num_runs * kUpTaskRows;
    for (int i = first_row; i < min(first_row + kUpTaskRows, step.num_rows); ++i) {
      const AdaptedRow& row = step.rows[i];
      for (int part = 0; part < step.parts; ++part) {
        const int begin = max(first, step.first_outputs[part]);
        const int count = min(first + kUpTaskOutputs, step.first_outputs[part + 1]) - begin;
        if (count <= 0) continue;
        float* out = step.out + i * outputs + begin;
        if (row.rank) {
          const T* up = static_cast<const T*>(step.up) + (row.index * outputs + begin) * rank;
          dot_rows(step.low + (i * step.parts + part) * rank, up, rank, rank_of(row), count, out);
        } else {
          std::memset(out, 0, count * sizeof *out);
        }
      }
    }
  });
}

void low_rank_update(Pool& pool, const LowRank& step) {
  with_type(step.type, [&]<class T>(T) { update_with<T>(pool, step); });
}

}  // namespace
}  // namespace sapwood
