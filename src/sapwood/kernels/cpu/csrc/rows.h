// What attention's products work on: rows of queries, and a block of pages.
#pragma once

#include <limits>

#include "activation.h"
#include "pages.h"

namespace sapwood {
namespace {

constexpr int kBlockPages = 8, kBlockKeys = kBlockPages * kPageSize;
// Finite, so that a row which has seen no key yet computes 0 rather than NaN.
constexpr float kNoPeak = std::numeric_limits<float>::lowest();

// limit x tanh(scores / limit)
INLINE Floats capped(Floats scores, float limit) {
  return times_sigmoid(splat(2 * limit), scores * (2 / limit)) - limit;
}

// One query head's progress through a span. Scores are scaled so that weights are powers of 2.
struct Part {
  Part() = default;
  Part(const Cache& cache, const Attention& step, size_t index, int head)
      : peak(step.parts + (index * cache.num_query_heads + head) * (cache.value_size + 2)),
        total(peak + 1),
        mix(peak + 2) {}

  float* peak;   // the largest score so far
  float* total;  // of the weights, 2^(score - peak)
  float* mix;    // [value size] the values, weighted
};

struct Row {
  const float* query;
  int begin, end;  // the positions that it sees
  Part part;
};

// The pages that a span has yet to read, in one column of its table.
struct PageList {
  // Past the end it repeats the last, for the sake of prefetching.
  int operator[](int index) const { return first[min(index, count - 1) * stride]; }

  const int32_t* first;
  int stride, count;
};

// One head's pages, from the start of a block on.
template <class T>
struct BlockPages {
  T* keys(int key) const { return head.keys(table[key / kPageSize]); }
  T* values(int key) const { return head.values(table[key / kPageSize]); }

  HeadPages<T> head;
  PageList table;
};

}  // namespace
}  // namespace sapwood
