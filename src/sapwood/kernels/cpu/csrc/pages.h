// How one KV head's keys and values lie in a page: as the weights of attention's two products.
#pragma once

#include "tile.h"

namespace sapwood {
namespace {

// Keys are whole panels, with a token for each output. Values are a row for each token, cut into
// steps of one panel's width; the columns left over follow in their own order.
template <class T>
struct HeadPages {
  using KeyDot = DotFor<T>;
  using ValueDot = FloatDot<T>;

  HeadPages(const Cache& cache, int head)
      : latent(cache.latent),
        key_size(cache.head_size - latent),
        value_size(cache.value_size),
        whole_columns(value_size / kPanelWidth * kPanelWidth),
        key_stride(cache.key_stride),
        value_stride(cache.value_stride),
        first_keys(static_cast<T*>(cache.keys) + head * kPageSize * key_size),
        first_values(static_cast<T*>(cache.values) + head * kPageSize * value_size) {}

  T* keys(int page) const { return first_keys + page * key_stride; }
  T* values(int page) const { return first_values + page * value_stride; }

  void store_key(int slot, const T* key) const {
    const int place = slot % kPageSize, column = place % kPanelWidth;
    T* panel = keys(slot / kPageSize) + (place - column) * key_size;
    // A key has a little of each line of its panel, and writes would wait for them one by one.
    constexpr int kStep = max<int>(1, kLineBytes / (kPanelWidth * sizeof(T)));
    for (int i = 0; i < key_size; i += kStep) {
      __builtin_prefetch(panel + KeyDot::place(i, column), 1);
    }
    for (int i = 0; i < key_size; ++i) panel[KeyDot::place(i, column)] = key[i];
  }

  void store_value(int slot, const T* value) const {
    T* row = values(slot / kPageSize) + slot % kPageSize * value_size;
    for (int first = 0; first < whole_columns; first += kPanelWidth) {
      for (int i = 0; i < kPanelWidth; ++i) row[first + ValueDot::place(0, i)] = value[first + i];
    }
    for (int i = whole_columns; i < value_size; ++i) row[i] = value[i];
  }

  int latent, key_size, value_size, whole_columns;  // the key's size leaves out the latent
  size_t key_stride, value_stride;
  T *first_keys, *first_values;
};

}  // namespace
}  // namespace sapwood
