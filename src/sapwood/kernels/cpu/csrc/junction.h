// What Gemma does between its products, in place.
#pragma once

#include "activation.h"
#include "norm.h"

namespace sapwood {
namespace {

void add_branches(Pool& pool, const Junction& junction) {
  const int width = junction.width;
  const float scale = junction.scale ? *junction.scale : 1;
  pool.run(junction.rows, [&](size_t row) {
    const size_t start = row * width;
    // Without a second branch neither has a norm, and the first is left as it is.
    const NormedRow first(junction.first + start, width, junction.first_norm);
    const NormedRow second((junction.second ? junction.second : junction.first) + start, width,
                           junction.second_norm);
    auto added = [&](int i) { return junction.second ? first.at(i) + second.at(i) : first.at(i); };
    Floats squares{};
    for (int i = 0; i < width; i += kLanes) {
      const Floats v = added(i);
      squares += v * v;
    }
    const float factor = 1 / std::sqrt(sum_of(squares) / width + junction.norm.eps);
    float* x = junction.residual + start;
    for (int i = 0; i < width; i += kLanes) {
      const Floats normed = added(i) * factor * load_floats(junction.norm.weight, i, width - i);
      store_floats(x + i, (load_floats(x + i, width - i) + normed) * scale, width - i);
    }
    for (int next = 0; next < Junction::kMaxNext && junction.normed[next]; ++next) {
      const NormedRow normed(x, width, junction.next_norms[next]);
      for (int i = 0; i < width; i += kLanes) {
        store_floats(junction.normed[next] + start + i, normed.at(i), width - i);
      }
    }
  });
}

void soft_cap(Pool& pool, float* x, size_t count, float cap) {
  constexpr size_t kBlock = 16384;
  pool.run((count + kBlock - 1) / kBlock, [&](size_t block) {
    float* own = x + block * kBlock;
    const int width = std::min(kBlock, count - block * kBlock);
    for (int i = 0; i < width; i += kLanes) {
      const Floats v = load_floats(own + i, width - i);
      // tanh(z) is 2 sigmoid(2 z) - 1. A NaN must stay one, for the sampler to refuse its row.
      const Floats capped = times_sigmoid(splat(2 * cap), v * (2 / cap)) - cap;
      store_floats(own + i, v == v ? capped : v, width - i);
    }
  });
}

}  // namespace
}  // namespace sapwood
