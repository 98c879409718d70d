// The delta rule and Mamba-2, a token at a time, so that no result depends on how a step is cut.
//
// A head's matrix is kept as panels, [panels][key size][kPanelWidth], of which the last may be
// narrower. Columns do not meet, so a panel stays in the first-level cache for a run of tokens,
// and a decoded token takes a state from memory once. Only a draft is left pending.
#pragma once

#include <algorithm>
#include <bit>

#include "activation.h"
#include "convolution.h"
#include "denormals.h"
#include "norm.h"

namespace sapwood {
namespace {

constexpr int kRunTokens = 32;  // whose keys and queries stay in the second-level cache
constexpr float kLengthEps = 1e-6f;

// What a token does to one head, in the terms that both rules share:
//
//   S = decay * S + outer(key, value_scale * value + recall_scale * key @ S)
//   result = query_scale * query @ S + skip * value
struct Turn {
  const float *query, *key, *value;
  float* result;
  float decay, value_scale, recall_scale, query_scale, skip;
  float* term = nullptr;  // takes what multiplies the key, if the token stays pending
};

// One head's piece of `LayerState.terms`: | position | decays | keys | values |.
struct Terms {
  float* piece;
  int key_size, value_size;

  Terms(const StateTables& tables, int state, const Scan& scan, int index)
      : piece(piece_of(tables, state, scan.terms, index)),
        key_size(scan.key_size),
        value_size(scan.value_size) {}

  int position() const { return std::bit_cast<int32_t>(*piece); }
  void set_position(int32_t position) const { *piece = std::bit_cast<float>(position); }
  float& decay(int i) const { return piece[1 + i]; }
  float* key(int i) const { return piece + 1 + kMaxPendingTokens + i * key_size; }
  float* value(int i) const { return key(kMaxPendingTokens) + i * value_size; }
};

// Takes one panel of a matrix through some tokens. `to` may be `from`.
//
// A token's pass over the panel also finds the next one's `key @ S`. That takes its terms in the
// order that a run's first token does, and so has the same bits.
template <bool Recalls>
INLINE void scan_panel(const Turn* turns, int count, const float* from, float* to, int key_size,
                       int column, int width) {
  const auto each_half = [&](auto visit) { visit(0, 0, width), visit(1, kLanes, width - kLanes); };
  constexpr int kRowBytes = kPanelWidth * sizeof(float);
  Prefetch next_panel{from + key_size * width, ceil_div(kRowBytes, count + Recalls)};
  Floats recalled[2] = {};
  if constexpr (Recalls) {
    for (int row = 0; row < key_size; ++row) {
      next_panel.next();
      const Floats key = splat(turns->key[row]);
      each_half([&](int half, int i, int left) {
        recalled[half] =
            multiply_add(recalled[half], key, load_floats(from + row * width + i, left));
      });
    }
  }
  for (int token = 0; token < count; ++token, from = to) {
    const Turn turn = turns[token];
    const float* const next_key = turns[min(token + 1, count - 1)].key;
    const Floats decay = splat(turn.decay);
    Floats values[2], updates[2], sums[2] = {};
    each_half([&](int half, int i, int left) {
      values[half] = load_floats(turn.value + column + i, left);
      updates[half] = turn.value_scale * values[half] + turn.recall_scale * recalled[half];
      if (turn.term) store_floats(turn.term + column + i, updates[half], left);
      recalled[half] = Floats{};
    });
#pragma GCC unroll 2
    for (size_t row = 0; row < size_t(key_size); ++row) {
      next_panel.next();
      const Floats key = splat(turn.key[row]), query = splat(turn.query[row]);
      const Floats next = splat(next_key[row]);
      each_half([&](int half, int i, int left) {
        const Floats kept = decay * load_floats(from + row * width + i, left);
        const Floats state = multiply_add(kept, key, updates[half]);
        store_floats(to + row * width + i, state, left);
        sums[half] = multiply_add(sums[half], query, state);
        if constexpr (Recalls) recalled[half] = multiply_add(recalled[half], next, state);
      });
    }
    each_half([&](int half, int i, int left) {
      const Floats result = turn.query_scale * sums[half] + turn.skip * values[half];
      store_floats(turn.result + column + i, result, left);
    });
  }
}

template <bool Recalls>
[[gnu::noinline, gnu::flatten]] void scan_matrix(const Turn* turns, int count, const float* from,
                                                 float* to, int key_size, int value_size) {
  for (int column = 0; column < value_size; column += kPanelWidth) {
    const int at = column * key_size, left = value_size - column;
    if (left >= kPanelWidth) {
      scan_panel<Recalls>(turns, count, from + at, to + at, key_size, column, kPanelWidth);
    } else {
      scan_panel<Recalls>(turns, count, from + at, to + at, key_size, column, left);
    }
  }
}

// Where the thread keeps a matrix that no state is to hold.
float* spare_matrix(size_t num_floats) {
  thread_local std::vector<Line> lines;
  lines.resize(max(lines.size(), whole_lines(num_floats * sizeof(float)) / kLineBytes));
  return reinterpret_cast<float*>(lines.data());
}

// A head's matrix as its chunk starts. `spare` has room for it, and for one result.
const float* starting_matrix(const StateTables& tables, int chunk, const Scan& scan, int index,
                             float* spare) {
  const int source = tables.sources[chunk], size = scan.key_size * scan.value_size;
  if (source < 0) return static_cast<float*>(std::memset(spare, 0, size * sizeof(float)));
  const float* const matrix = piece_of(tables, source, scan.matrices, index);
  const Terms terms(tables, source, scan, index);
  const int count = min(tables.starts[chunk] - terms.position(), kMaxPendingTokens);
  if (count <= 0) return matrix;
  Turn turns[kMaxPendingTokens];
  for (int i = 0; i < count; ++i) {
    const float* const key = terms.key(i);
    turns[i] = {key, key, terms.value(i), spare + size, terms.decay(i), 1, 0, 0, 0};
  }
  scan_matrix<false>(turns, count, matrix, spare, scan.key_size, scan.value_size);
  return spare;
}

// Takes one head through one chunk, in runs that end wherever a state is stored.
template <class Head>
void scan_chunk(const StateTables& tables, int chunk, const Scan& scan, int index,
                const Head& head) {
  float* const spare = spare_matrix((scan.key_size + 1) * scan.value_size);
  const float* from = starting_matrix(tables, chunk, scan, index, spare);
  const Store *const stores = tables.stores + tables.first_stores[chunk], *store = stores,
              *const stores_end = tables.stores + tables.first_stores[chunk + 1];
  const int first = tables.first_tokens[chunk], length = tables.first_tokens[chunk + 1] - first;
  for (int done = 0; done < length;) {
    int count = min(kRunTokens, length - done);
    float* to = spare;
    const bool is_draft = store == stores_end && store != stores;
    if (store != stores_end && store->num_tokens <= done + count) {
      count = store->num_tokens - done;
      Terms(tables, store->target, scan, index).set_position(tables.starts[chunk] + done + count);
      to = piece_of(tables, store++->target, scan.matrices, index);
    }
    Turn turns[kRunTokens];
    for (int i = 0; i < count; ++i) {
      turns[i] = head.turn(first + done + i);
      prefetch_floats(turns[i].value, scan.value_size);
      prefetch_floats(turns[i].result, scan.value_size);
      prefetch_floats(head.gate(first + done + i), scan.value_size);
      if (is_draft) {
        const Terms terms(tables, store[-1].target, scan, index);
        std::memcpy(terms.key(i), turns[i].key, scan.key_size * sizeof(float));
        terms.decay(i) = turns[i].decay, turns[i].term = terms.value(i);
      }
    }
    scan_matrix<Head::kRecalls>(turns, count, from, to, scan.key_size, scan.value_size);
    for (int i = 0; i < count; ++i) {
      const NormedRow y(turns[i].result, scan.value_size, head.norm());
      const float* gate = head.gate(first + done + i);
      for (int at = 0, left = scan.value_size; left > 0; at += kLanes, left -= kLanes) {
        const Floats z = load_floats(gate + at, left);
        store_floats(turns[i].result + at, times_sigmoid(y.at(at) * z, z), left);
      }
    }
    from = to, done += count;
  }
}

// From some columns of the inputs to silu(convolution), in the scratch space.
struct SiluEnds {
  const float* inputs;
  size_t inputs_stride;
  float* out;
  size_t out_stride;

  INLINE void prefetch(size_t token, int channel) const {
    prefetch_floats(inputs + token * inputs_stride + channel, kStripWidth);
    prefetch_floats(out + token * out_stride + channel, kStripWidth);
  }
  INLINE Floats read(size_t token, int channel, int count) const {
    return load_floats(inputs + token * inputs_stride + channel, count);
  }
  INLINE void write(size_t token, int channel, int count, Floats y) const {
    store_floats(out + token * out_stride + channel, times_sigmoid(y, y), count);
  }
};

// The convolution's inputs begin at `column`.
template <class Head>
void convolve_and_scan(Pool& pool, const Recurrence& layer, const auto& rule, int column) {
  const SiluEnds ends{layer.inputs + column, layer.inputs_stride, rule.convolved,
                      rule.convolved_stride};
  convolve(pool, layer, ends);
  pool.run(layer.tables.num_chunks * rule.num_heads, [&](int task) {
    const DenormalsAsZero guard;  // a head that forgets quickly makes many
    const int chunk = task / rule.num_heads, index = task % rule.num_heads;
    scan_chunk(layer.tables, chunk, rule, index, Head{layer, rule, index});
  });
}

INLINE float softplus(float x) { return max(x, 0.f) + std::log1p(std::exp(-std::abs(x))); }

INLINE float inverse_length(const float* x, int size) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats v = load_floats(x + i, size - i);
    squares = multiply_add(squares, v, v);
  }
  return 1 / std::sqrt(sum_of(squares) + kLengthEps);
}

// The inputs are | q | k | v | z |, and the gates | b | a |.
struct DeltaHead {
  static constexpr bool kRecalls = true;
  const Recurrence& layer;
  const DeltaRule& rule;
  int index;
  int group = index / (rule.num_heads / rule.num_groups);
  float rate = std::exp(rule.log_rates[index]);

  Turn turn(size_t token) const {
    const int keys = rule.num_groups * rule.key_size;
    const float* row = rule.convolved + token * rule.convolved_stride;
    const float *query = row + group * rule.key_size, *key = query + keys;
    const float* gates = rule.gates + token * rule.gates_stride + index;
    const float decay = std::exp(-rate * softplus(gates[rule.num_heads] + rule.step_bias[index]));
    const float key_scale = inverse_length(key, rule.key_size);
    const float value_scale = key_scale / (1 + std::exp(-gates[0]));
    return {
        .query = query,
        .key = key,
        .value = row + 2 * keys + index * rule.value_size,
        .result = layer.out + (token * rule.num_heads + index) * rule.value_size,
        .decay = decay,
        .value_scale = value_scale,
        .recall_scale = -value_scale * key_scale * decay,
        .query_scale = inverse_length(query, rule.key_size) / std::sqrt(float(rule.key_size)),
        .skip = 0,
    };
  }
  const float* gate(size_t token) const {
    return layer.inputs + token * layer.inputs_stride + layer.channels + index * rule.value_size;
  }
  Norm norm() const { return rule.norm; }
};

void gated_delta(Pool& pool, const Recurrence& layer, const DeltaRule& rule) {
  convolve_and_scan<DeltaHead>(pool, layer, rule, 0);
}

// The inputs are | z | x | B | C | dt |.
struct SsdHead {
  static constexpr bool kRecalls = false;
  const Recurrence& layer;
  const Ssd& rule;
  int index;
  int group = index / (rule.num_heads / rule.num_groups);
  float rate = std::exp(rule.log_rates[index]);

  Turn turn(size_t token) const {
    const int inner = rule.num_heads * rule.value_size;
    const float* row = rule.convolved + token * rule.convolved_stride;
    const float* key = row + inner + group * rule.key_size;
    const float* query = key + rule.num_groups * rule.key_size;
    prefetch_floats(key, rule.key_size), prefetch_floats(query, rule.key_size);
    const float dt = layer.inputs[token * layer.inputs_stride + inner + layer.channels + index];
    const float step =
        std::clamp(softplus(dt + rule.step_bias[index]), rule.min_step, rule.max_step);
    return {
        .query = query,
        .key = key,
        .value = row + index * rule.value_size,
        .result = layer.out + token * inner + index * rule.value_size,
        .decay = std::exp(-rate * step),
        .value_scale = step,
        .recall_scale = 0,
        .query_scale = 1,
        .skip = rule.skip[index],
    };
  }
  const float* gate(size_t token) const {
    return layer.inputs + token * layer.inputs_stride + index * rule.value_size;
  }
  Norm norm() const { return {}; }  // it spans a group of heads, and follows the gate
};

void ssd(Pool& pool, const Recurrence& layer, const Ssd& rule) {
  const int inner = rule.num_heads * rule.value_size, width = inner / rule.num_groups;
  convolve_and_scan<SsdHead>(pool, layer, rule, inner);
  if (!rule.norm.weight.data) return;
  const int num_tokens = layer.tables.first_tokens[layer.tables.num_chunks];
  pool.run(num_tokens * rule.num_groups, [&](size_t task) {
    float* share = layer.out + task * width;
    const NormedRow y(share, width, rule.norm, task % rule.num_groups * width);
    for (int i = 0; i < width; i += kLanes) store_floats(share + i, y.at(i), width - i);
  });
}

}  // namespace
}  // namespace sapwood
