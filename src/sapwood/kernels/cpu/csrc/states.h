// The arguments of recurrent layers, as in recurrence.py of the kernels' interface.
#pragma once

#include "level.h"

namespace sapwood {

constexpr int kMaxTaps = 16;
constexpr int kMaxPendingTokens = 7;  // as in plan.py

// A row of `StateTables.stores`.
struct Store {
  int32_t chunk, num_tokens, target;
};

// `StateTables` of plan.py.
struct StateTables {
  int num_chunks, state_pages;
  const int32_t* first_tokens;  // [chunks + 1]
  const int32_t* first_stores;  // [chunks + 1]
  const int32_t* starts;        // [chunks] positions
  const int32_t* pages;
  const int32_t* sources;
  const Store* stores;
};

struct StatePieces {
  float* pool;
  size_t page_stride, piece_stride;
  int in_page, first;
};

// What all three kinds of layer have.
struct Recurrence {
  StateTables tables;
  const float* inputs;
  size_t inputs_stride;
  Values weight, bias;  // the convolution's
  int channels, taps;
  StatePieces history;
  float* out;
};

// What the delta rule and Mamba-2 add. In Mamba-2, a key is B, a query C and a value x.
struct Scan {
  StatePieces matrices, terms;
  int num_groups, num_heads, key_size, value_size;  // a group of heads shares keys and queries
  const float *log_rates, *step_bias;
  Norm norm;
  float* convolved;  // [tokens, channels], as scratch space
  size_t convolved_stride;
};

struct DeltaRule : Scan {
  const float* gates;
  size_t gates_stride;
};

struct Ssd : Scan {
  const float* skip;
  float min_step, max_step;
};

}  // namespace sapwood
