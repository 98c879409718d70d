// What each token's adapter adds to a product. The adapters are read where they lie, unpacked.
#pragma once

#include "simd.h"

namespace sapwood {
namespace {

constexpr int kDotsAtOnce = 4;  // so that few steps wait for one another
constexpr int kUpTaskOutputs = 256, kUpTaskTokens = 16;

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
  const auto rank_of = [&](int token) {  // past which a slot holds only zeros
    const int slot = step.slots[token];
    return slot < 0 ? 0 : min(ceil_div(step.ranks[slot], kLanes) * kLanes, step.rank);
  };
  pool.run(step.tokens * step.parts, [&](size_t task) {
    const size_t token = task / step.parts, part = task % step.parts;
    if (!rank_of(token)) return;
    const T* down = static_cast<const T*>(step.down);
    down += (step.slots[token] * step.parts + part) * rank * step.inputs;
    dot_rows(step.x + token * step.inputs, down, step.inputs, step.inputs, rank_of(token),
             step.low + task * rank);
  });
  const int num_runs = ceil_div(outputs, kUpTaskOutputs);
  pool.run(num_runs * ceil_div(step.tokens, kUpTaskTokens), [&](int task) {
    const int first = task % num_runs * kUpTaskOutputs,
              first_token = task / num_runs * kUpTaskTokens;
    for (int token = first_token; token < min(first_token + kUpTaskTokens, step.tokens); ++token) {
      for (int part = 0; part < step.parts; ++part) {
        const int begin = max(first, step.first_outputs[part]);
        const int count = min(first + kUpTaskOutputs, step.first_outputs[part + 1]) - begin;
        if (count <= 0) continue;
        float* out = step.out + token * outputs + begin;
        if (rank_of(token)) {
          const T* up =
              static_cast<const T*>(step.up) + (step.slots[token] * outputs + begin) * rank;
          dot_rows(step.low + (token * step.parts + part) * rank, up, rank, rank_of(token), count,
                   out);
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
