// Norms and rotates queries and keys, and stores keys and values.
#pragma once

#include "norm.h"
#include "pages.h"

namespace sapwood {
namespace {

// Neighbouring tokens' keys share cache lines, so one thread should write them.
constexpr int kRopeTaskTokens = 8;

// Turns the first `rotary_size` of a head's numbers, and copies the rest.
template <class T>
void rotate(const NormedRow& x, int size, const float* rotation, int rotary_size, T* out) {
  const int half = rotary_size / 2;
  for (int i = 0; i < half; i += kLanes) {
    const Floats low = x.at(i), cos = load_floats(rotation + i, half - i);
    const Floats high = x.at(half + i), sin = load_floats(rotation + half + i, half - i);
    store_floats(out + i, low * cos - high * sin, half - i);
    store_floats(out + half + i, high * cos + low * sin, half - i);
  }
  for (int i = rotary_size; i < size; i += kLanes) store_floats(out + i, x.at(i), size - i);
}

template <class T>
void store_token(const HeadPages<T>& pages, int slot, const NormedRow& key, const NormedRow& value,
                 const float* rotation, int rotary_size) {
  T narrow[kMaxHeadSize];
  rotate(key, pages.key_size, rotation, rotary_size, narrow);
  pages.store_key(slot, narrow);
  for (int i = 0; i < pages.value_size; i += kLanes) store_floats(narrow + i, value.at(i));
  pages.store_value(slot, narrow);
}

template <class T>
void rope_token(const Cache& cache, const Rope& rope, size_t token) {
  const int size = cache.head_size, slot = rope.slots[token];
  const int query_width = cache.num_query_heads * size, kv_width = cache.num_kv_heads * size;
  const int spread = 1 + rope.has_gates, kv_parts = rope.has_keys * (1 + rope.has_values);
  const float* queries = rope.qkv + token * (spread * query_width + kv_parts * kv_width);
  const float* rotation = rope.rotation + token * rope.rotary_size;
  for (int i = 0; i < query_width; i += size) {
    const NormedRow query(queries + spread * i, size, rope.query_norm, rope.norms_by_head * i);
    rotate(query, size, rotation, rope.rotary_size, rope.queries + token * query_width + i);
  }
  if (slot < 0 || !rope.has_keys) return;
  for (int head = 0; head < cache.num_kv_heads; ++head) {
    const float* numbers = queries + spread * query_width + head * size;
    const int first_weight = rope.norms_by_head * head * size;
    const NormedRow key(numbers, size, rope.key_norm, first_weight);
    const NormedRow value(numbers + rope.has_values * kv_width, size, rope.value_norm,
                          first_weight);
    store_token(HeadPages<T>(cache, head), slot, key, value, rotation, rope.rotary_size);
  }
}

template <class T>
void rope_token(const Cache& cache, const LatentRope& rope, size_t token) {
  const int size = cache.head_size - cache.latent, slot = rope.slots[token];
  const float* rotation = rope.rotation + token * size;
  const float* query = rope.queries + token * rope.queries_stride + rope.plain_size;
  float* out = rope.out + token * cache.num_query_heads * cache.head_size + cache.latent;
  for (int head = 0; head < cache.num_query_heads; ++head) {
    const NormedRow end(query + head * (rope.plain_size + size), size, {});
    rotate(end, size, rotation, size, out + head * cache.head_size);
  }
  if (slot < 0) return;
  const float* numbers = rope.latents + token * rope.latents_stride;
  const NormedRow latent(numbers, cache.latent, rope.norm), key(numbers + cache.latent, size, {});
  store_token(HeadPages<T>(cache, 0), slot, key, latent, rotation, size);
}

template <class AnyRope>
void rope_and_store(Pool& pool, const Cache& cache, const AnyRope& rope) {
  with_cache_type(cache.type, [&]<class T>(T) {
    pool.run(ceil_div(rope.tokens, kRopeTaskTokens), [&](int task) {
      const int first = task * kRopeTaskTokens, end = min(rope.tokens, first + kRopeTaskTokens);
      for (int token = first; token < end; ++token) rope_token<T>(cache, rope, token);
    });
  });
}

}  // namespace
}  // namespace sapwood
