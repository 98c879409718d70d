// Norms and rotates queries and keys, and stores keys and values.
#pragma once

#include "norm.h"
#include "pages.h"

namespace sapwood {
namespace {

// Neighbouring tokens' keys share cache lines, so one thread should write them.
constexpr int kRopeTaskTokens = 8;

template <class T>
void rotate(const float* head, int size, const Norm& norm, const float* rotation, T* out) {
  const NormedRow x(head, size, norm);
  const int half = size / 2;
  for (int i = 0; i < half; i += kLanes) {
    const Floats low = x.at(i), cos = load_floats(rotation + i, half - i);
    const Floats high = x.at(half + i), sin = load_floats(rotation + half + i, half - i);
    store_floats(out + i, low * cos - high * sin, half - i);
    store_floats(out + half + i, high * cos + low * sin, half - i);
  }
}

template <class T>
void rope_token(const Cache& cache, const Rope& rope, size_t token) {
  const int size = cache.head_size, slot = rope.slots[token];
  const int query_width = cache.num_query_heads * size, kv_width = cache.num_kv_heads * size;
  const float* queries = rope.qkv + token * (query_width + 2 * kv_width);
  const float* rotation = rope.rotation + token * size;
  for (int i = 0; i < query_width; i += size) {
    rotate(queries + i, size, rope.query_norm, rotation, rope.queries + token * query_width + i);
  }
  if (slot < 0) return;
  for (int head = 0; head < cache.num_kv_heads; ++head) {
    const HeadPages<T> pages(cache, head);
    const float *key = queries + query_width + head * size, *value = key + kv_width;
    T narrow[kMaxHeadSize];
    rotate(key, size, rope.key_norm, rotation, narrow);
    pages.store_key(slot, narrow);
    for (int i = 0; i < size; i += kLanes)
      store_floats(narrow + i, load_floats(value + i, size - i));
    pages.store_value(slot, narrow);
  }
}

void rope_and_store(Pool& pool, const Cache& cache, const Rope& rope) {
  with_type(cache.type, [&]<class T>(T) {
    pool.run(ceil_div(rope.tokens, kRopeTaskTokens), [&](int task) {
      const int first = task * kRopeTaskTokens, end = min(rope.tokens, first + kRopeTaskTokens);
      for (int token = first; token < end; ++token) rope_token<T>(cache, rope, token);
    });
  });
}

}  // namespace
}  // namespace sapwood
