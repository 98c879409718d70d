// The causal convolution that begins every recurrent layer.
//
// A task takes a strip of channels through the whole step. No other touches that strip of any
// history, so a chunk may store into its own source.
#pragma once

#include "states.h"
#include "tile.h"

namespace sapwood {
namespace {

constexpr int kStripVectors = 8;
constexpr int kStripWidth = kStripVectors * kLanes;
// Rows and histories lie too far apart for the processor to fetch them by itself.
constexpr int kTokensAhead = 6, kChunksAhead = 2;

INLINE float* piece_of(const StateTables& tables, size_t state, const StatePieces& pieces,
                       int index = 0) {
  const int column = (pieces.first + index) / pieces.in_page;
  const int place = (pieces.first + index) % pieces.in_page;
  const size_t page = tables.pages[state * tables.state_pages + column];
  return pieces.pool + page * pieces.page_stride + place * pieces.piece_stride;
}

INLINE void prefetch_floats(const float* first, int count) {
  for (int i = 0; i < count; i += kLineBytes / sizeof(float)) __builtin_prefetch(first + i);
}

class Strip {
 public:
  Strip(const Recurrence& layer, int index)
      : layer_(layer),
        first_(index * kStripWidth),
        width_(min(kStripWidth, layer.channels - first_)) {
    const int taps = layer.taps;
    float by_channel[kStripWidth * kMaxTaps];
    for (int i = 0; i < kStripWidth * taps; i += kLanes) {
      store(by_channel + i, load_floats(layer.weight, first_ * taps + i, width_ * taps - i));
    }
    for (int tap = 0; tap < taps; ++tap) {
      for (int i = 0; i < kStripWidth; ++i) weights_[tap][i] = by_channel[i * taps + tap];
    }
    for (int i = 0; i < kStripWidth; i += kLanes) {
      store(bias_ + i,
            layer.bias.data ? load_floats(layer.bias, first_ + i, width_ - i) : Floats{});
    }
  }

  void run(const auto& ends) {
    const StateTables& tables = layer_.tables;
    for (int chunk = 0; chunk < tables.num_chunks; ++chunk) {
      load_history(chunk);
      if (chunk + kChunksAhead < tables.num_chunks) prefetch_history(chunk + kChunksAhead);
      const int first = tables.first_tokens[chunk], last_tap = layer_.taps - 1;
      const Store *const stores = tables.stores + tables.first_stores[chunk], *next = stores,
                  *const stores_end = tables.stores + tables.first_stores[chunk + 1];
      for (int token = first; token < tables.first_tokens[chunk + 1]; ++token) {
        ends.prefetch(token + kTokensAhead, first_);
        advance(token, ends);
        const int done = token + 1 - first, end = tables.starts[chunk] + done;
        if (next == stores_end) {
          if (next != stores) store_history(next[-1].target, end, 1);
        } else if (done == next->num_tokens) {
          const bool has_earlier = next->target == tables.sources[chunk];
          store_history(next++->target, end, has_earlier ? done : last_tap);
        }
      }
    }
  }

 private:
  INLINE void advance(int token, const auto& ends) {
    const int last = layer_.taps - 1;
    Floats sums[kStripVectors];
    for_each_vector([&](int vector, int i) {
      const Floats x = ends.read(token, first_ + i, width_ - i);
      store(seen_[last] + i, x);
      sums[vector] = multiply_add(load<Floats>(bias_ + i), x, load<Floats>(weights_[last] + i));
    });
    for (int tap = 0; tap < last; ++tap) {
      for_each_vector([&](int vector, int i) {
        const Floats x = load<Floats>(seen_[tap] + i);
        sums[vector] = multiply_add(sums[vector], x, load<Floats>(weights_[tap] + i));
        store(seen_[tap] + i, load<Floats>(seen_[tap + 1] + i));
      });
    }
    for_each_vector(
        [&](int vector, int i) { ends.write(token, first_ + i, width_ - i, sums[vector]); });
  }

  INLINE static void for_each_vector(auto visit) {
#pragma GCC unroll 8
    for (int vector = 0; vector < kStripVectors; ++vector) visit(vector, vector * kLanes);
  }

  // Visits the rows of a history that hold the `count` inputs before `end`, with their taps.
  INLINE void for_each_row(int state, int end, int count, auto visit) const {
    float* const ring = piece_of(layer_.tables, state, layer_.history) + first_;
    const int last_tap = layer_.taps - 1, num_rows = last_tap + kMaxPendingTokens;
    for (int tap = last_tap - count, row = (end - count + num_rows) % num_rows; tap < last_tap;) {
      visit(ring + row * layer_.channels, tap++);
      if (++row == num_rows) row = 0;
    }
  }

  INLINE void prefetch_history(int chunk) const {
    const int source = layer_.tables.sources[chunk], end = layer_.tables.starts[chunk] + 1;
    if (source < 0) return;
    // With the row that its first token will write.
    for_each_row(source, end, layer_.taps,
                 [](const float* row, int) { prefetch_floats(row, kStripWidth); });
  }

  void load_history(int chunk) {
    const int source = layer_.tables.sources[chunk], count = layer_.taps - 1;
    std::memset(seen_, 0, count * sizeof seen_[0]);
    if (source < 0) return;
    for_each_row(source, layer_.tables.starts[chunk], count, [&](const float* row, int tap) {
      std::memcpy(seen_[tap], row, width_ * sizeof(float));
    });
  }

  void store_history(int state, int end, int count) const {
    for_each_row(state, end, min(count, layer_.taps - 1), [&](float* row, int tap) {
      std::memcpy(row, seen_[tap], width_ * sizeof(float));
    });
  }

  const Recurrence& layer_;
  int first_, width_;
  alignas(kLineBytes) float weights_[kMaxTaps][kStripWidth];
  alignas(kLineBytes) float seen_[kMaxTaps][kStripWidth];  // the oldest first
  alignas(kLineBytes) float bias_[kStripWidth];
};

// `ends` reads the convolution's inputs and writes its results, up to `count` channels at a time.
void convolve(Pool& pool, const Recurrence& layer, const auto& ends) {
  pool.run(ceil_div(layer.channels, kStripWidth),
           [&](int index) { Strip(layer, index).run(ends); });
}

// From | b | c | x | to c * convolution(b * x).
struct GatedEnds {
  const Recurrence& layer;

  INLINE const float* input(size_t token, int part, int channel) const {
    return layer.inputs + token * layer.inputs_stride + part * layer.channels + channel;
  }
  INLINE void prefetch(size_t token, int channel) const {
    for (int part = 0; part < 3; ++part) prefetch_floats(input(token, part, channel), kStripWidth);
    prefetch_floats(layer.out + token * layer.channels + channel, kStripWidth);
  }
  INLINE Floats read(size_t token, int channel, int count) const {
    return load_floats(input(token, 0, channel), count) *
           load_floats(input(token, 2, channel), count);
  }
  INLINE void write(size_t token, int channel, int count, Floats y) const {
    y *= load_floats(input(token, 1, channel), count);
    store_floats(layer.out + token * layer.channels + channel, y, count);
  }
};

void short_conv(Pool& pool, const Recurrence& layer) { convolve(pool, layer, GatedEnds{layer}); }

}  // namespace
}  // namespace sapwood
