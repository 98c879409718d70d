// What every instruction-set level provides, and the arguments that it takes.
//
// Activations are float32 rows, contiguous unless a stride is given. Nothing here owns memory or
// checks a shape: the Python side does both.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "pool.h"

namespace sapwood {

constexpr int kPageSize = 32;
constexpr int kMaxHeadSize = 1024;
constexpr int kPieceQueries = 256;

enum class Type { float32, float16, bfloat16, fp8_e4m3, fp8_e5m2 };  // only a cache may be fp8

// How a matrix is kept.
enum class Format {
  float32,
  float16,
  bfloat16,
  int16,  // these three have a scale for each output
  int8_weights,
  int8_dynamic,
  int8_groups,  // and the rest one for each group of an output's inputs
  int4_groups,
  fp8_groups,
  fp4_groups,
  q4_0,  // from here on GGUF's, in the order of codings.h
  q4_1,
  q5_0,
  q5_1,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  mxfp4,
  q8_0,
  iq4_nl,
  iq4_xs,
};

constexpr bool is_coded(Format format) { return format >= Format::q4_0; }

// A product reads this many equal parts of a matrix side by side, each from its start to its end.
constexpr int num_streams(Format format) { return is_coded(format) ? 2 : 1; }

enum class Activation { none, silu, gelu, gelu_tanh, relu2, clamped_silu };

// Numbers in the model's own type. `data` is null if there are none.
struct Values {
  const void* data;
  Type type;
};

struct Norm {
  Values weight;
  float eps;
  Values bias;
  bool centered;
};

// One matrix, or the first of a stack whose members follow one another.
struct Matrix {
  Format format;
  int outputs;  // after gating: a gated matrix has twice as many rows
  int inputs;
  int group;  // inputs that share a scale: a multiple of 32 (16 for fp4), or all of them
  bool gated;
  int count;   // in the stack
  void* data;  // `Level::matrix_bytes` for each, which keeps them aligned to 64
  // The matrix that was packed next, which a model also tends to use next. It may be gone.
  Pool::Memory next = {};
  const Matrix* rest = nullptr;  // the outputs that follow, if they have another format
};

// One matrix, row by row.
struct Unpacked {
  void* values;  // in the format's own type. Int4 is two a byte, the earlier input in the low bits.
  // [rows, groups] of float32. In groups of integers, the low byte is instead the signed zero
  // point. For fp4, see fp4.h. GGUF's formats have only values, which are as in the file.
  uint32_t* scales;
};

struct Product {
  Matrix matrix;
  int rows;
  const float* x;  // [rows, inputs]
  size_t x_stride;
  float* out;  // [rows, outputs]
  size_t out_stride;
  const int32_t* x_rows = nullptr;  // the rows of `x` to take, if not its first
  Norm norm = {};
  Values bias = {};
  const float* update = nullptr;             // [rows, the matrix's rows], added as the bias is
  Activation activation = Activation::none;  // a gated matrix needs one
  bool adds = false;                         // to what `out` holds
  void* scratch = nullptr;                   // `Level::scratch_bytes` long, aligned to 64
};

// One row of inputs, and the adapter that it meets.
struct AdaptedRow {
  const float* x;
  size_t index;  // in `down` and `up`
  int rank;      // from which that slot holds only zeros
};

// `Adapters` of interface.py, and the rows that they are applied to.
struct LowRank {
  const void *down, *up;
  Type type;
  const int32_t* first_outputs;  // [parts + 1]
  int parts, rank, inputs;
  const AdaptedRow* rows;
  int num_rows;
  float* low;  // [rows, parts, rank], for the first product
  float* out;  // [rows, the matrix's rows]
};

// One layer's keys and values: [pages, KV heads, kPageSize x stored size], in an order of our own.
struct Cache {
  void* keys;
  void* values;
  Type type;
  int num_query_heads, num_kv_heads;
  int head_size, value_size;  // as in `Heads` of interface.py
  int latent;                 // the start of a key that is its value, and is stored only there
  size_t key_stride, value_stride;  // from one page to the next, in numbers
};

struct Rope {
  const float* qkv;       // [tokens, heads, head size]
  const float* rotation;  // [tokens, rotary size]
  const int32_t* slots;   // [tokens]
  int tokens, rotary_size;
  Norm query_norm, key_norm, value_norm;
  bool norms_by_head;
  bool has_gates, has_keys, has_values;  // `QkvLayout` of interface.py
  float* queries;                        // [tokens, query heads, head size]
};

struct LatentRope {
  const float* queries;   // [tokens, heads x (plain size + rotary size)]
  const float* latents;   // [tokens, latent + rotary size]
  const float* rotation;  // [tokens, rotary size]
  const int32_t* slots;   // [tokens]
  size_t queries_stride, latents_stride;
  int tokens, plain_size;
  Norm norm;
  float* out;  // [tokens, heads, head size], of which only each head's rotary end is written
};

// A token that reads a span, the positions that it sees, and the part that takes its result.
struct Reader {
  int32_t token, first_seen, last_seen, part;
};

// Positions of one page table, and the readers that attend to them together, by rising position
// unless all of them lie beyond it. `begin` starts a page.
struct Span {
  int32_t first_reader, num_readers, table_offset, begin, end;
};

struct Attention {
  const Span* spans;
  int num_spans;
  const Reader* readers;
  const int32_t* pages;
  int table_width, column;     // the pages in an entry of a table, and which is this layer's
  const int32_t* first_parts;  // [tokens + 1]
  int tokens;
  const float* queries;   // [tokens, query heads, head size]
  float scale, soft_cap;  // a cap of 0 is none
  const float* sinks;     // [query heads], or null
  const float* gates;     // [tokens, query heads, value size], or null
  size_t gates_token_stride, gates_head_stride;
  float* parts;         // [parts, query heads, value size + 2]
  float* out;           // [tokens, query heads, value size]
  bool rounds_weights;  // whether the softmax's may be bfloat16, where that is faster
  bool in_words;        // whether a span with many readers may be rounded to 16-bit integers
};

// Up to `kPieceQueries` of a prompt's queries: a row of `cut_prompts` in packed.py.
struct Piece {
  int32_t first_token, length, first_query;
};

// `AttendPacked` of packed.py.
struct PackedAttention {
  const float* qkv;  // [tokens, heads, head size]
  const Piece* pieces;
  int num_pieces, num_query_heads, num_kv_heads, head_size;
  float scale;
  int reach;
  Norm query_norm, key_norm;
  const float* rotation;  // [tokens, rotary size]
  int rotary_size;
  const float* biases;  // [query heads, distances], or null
  int num_distances;
  float* out;  // [tokens, query heads, head size]
};

// `DRAW` of interface.py.
struct Draw {
  int32_t row, position;
  uint32_t key_low, key_high;
  int32_t top_k, penalized, biased;
  float temperature, top_p, min_p, frequency_penalty, presence_penalty, repetition_penalty;
};

struct Sampling {
  const float* logits;  // [draws, vocab]
  const Draw* draws;
  int num_draws, vocab_size;
  const int32_t* seen;  // these three are `SamplerState`
  const float* bias;
  int32_t* last_token_ids;
  float* scores;       // [draws, vocab]
  int32_t* token_ids;  // [draws]
};

struct Recurrence;  // these three are in states.h
struct DeltaRule;
struct Ssd;

// `Junction` of interface.py, with its rows. What it lacks is null.
struct Junction {
  static constexpr int kMaxNext = 3;
  float* residual;
  const float *first, *second;
  int rows, width;
  const float* scale;
  Norm norm = {}, first_norm = {}, second_norm = {}, next_norms[kMaxNext] = {};
  float* normed[kMaxNext] = {};
};

// Packed matrices, caches and states belong to the level that wrote them.
struct Level {
  const char* name;
  size_t (*matrix_bytes)(const Matrix&);
  size_t (*scratch_bytes)(const Matrix&, int rows);
  void (*pack)(Pool&, const Matrix&, Unpacked from);
  void (*unpack)(Pool&, const Matrix&, Unpacked to);
  void (*embed)(Pool&, const Matrix&, const int32_t* ids, int count, float* out);
  void (*norm)(Pool&, const float* x, int rows, int width, const Norm&, float* out, bool adds);
  void (*post_norm)(Pool&, const float* x, int rows, int width, const Norm&, float* residual);
  void (*add_branches)(Pool&, const Junction&);
  void (*soft_cap)(Pool&, float* x, size_t count, float cap);
  void (*linear)(Pool&, const Product*, int count);  // of matrices in one format
  void (*low_rank_update)(Pool&, const LowRank&);
  void (*rope_and_store)(Pool&, const Cache&, const Rope&);
  void (*store_latent)(Pool&, const Cache&, const LatentRope&);
  void (*attend)(Pool&, const Cache&, const Attention&);
  void (*attend_packed)(Pool&, const PackedAttention&);
  void (*short_conv)(Pool&, const Recurrence&);
  void (*gated_delta)(Pool&, const Recurrence&, const DeltaRule&);
  void (*ssd)(Pool&, const Recurrence&, const Ssd&);
  void (*sample)(Pool&, const Sampling&);
};

extern const Level portable, avx2, avx512bw, avx512, amx, neon, dotprod, i8mm;

// Those that this build has and this machine can run, from the slowest to the fastest.
std::vector<const Level*> usable_levels();

}  // namespace sapwood
