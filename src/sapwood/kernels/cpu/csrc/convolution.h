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
      load_history(tables.sources[chunk]);
      if (chunk + kChunksAhead < tables.num_chunks) {
        prefetch_history(tables.sources[chunk + kChunksAhead]);
      }
      const int first = tables.first_tokens[chunk];
      int next = tables.first_stores[chunk];
      for (int token = first; token < tables.first_tokens[chunk + 1]; ++token) {
        ends.prefetch(token + kTokensAhead, first_);
        advance(token, ends);
        if (next == tables.first_stores[chunk + 1]) continue;
        if (token + 1 == first + tables.stores[next].num_tokens) {
          store_history(tables.stores[next++].target);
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

  float* history(int state, int tap) const {
    return piece_of(layer_.tables, state, layer_.history) + tap * layer_.channels + first_;
  }

  INLINE void prefetch_history(int state) const {
    for (int tap = 0; state >= 0 && tap < layer_.taps - 1; ++tap) {
      prefetch_floats(history(state, tap), kStripWidth);
    }
  }

  void load_history(int state) {
    for (int tap = 0; tap < layer_.taps - 1; ++tap) {
      std::memset(seen_[tap], 0, sizeof seen_[tap]);
      if (state >= 0) std::memcpy(seen_[tap], history(state, tap), width_ * sizeof(float));
    }
  }

  void store_history(int state) const {
    for (int tap = 0; tap < layer_.taps - 1; ++tap) {
      std::memcpy(history(state, tap), seen_[tap], width_ * sizeof(float));
    }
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
