// The Python module. Tensors arrive as addresses, so it needs nothing of PyTorch's.
//
// Calls keep the GIL: they are short, and it guards the pool and the scratch space.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <span>

#include "level.h"
#include "routing.h"
#include "states.h"

namespace nb = nanobind;
using namespace sapwood;

namespace {

// Becomes whichever pointer it is assigned to.
struct At {
  uintptr_t address;

  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
};

using Address = uintptr_t;
using ValuesArgument = std::tuple<Address, Type>;
using NormArgument = std::tuple<ValuesArgument, float, ValuesArgument, bool>;
using CacheArgument = std::tuple<Address, Address, Type, int, int, int, int, size_t, size_t>;
using RoutingArgument =
    std::tuple<int, bool, bool, float, Address, int, int, int, float, Address, Address>;
using AdaptersArgument =
    std::tuple<ValuesArgument, Address, Address, int, int, std::vector<int32_t>, int, int, Address>;
using HeadsArgument = std::tuple<Address, size_t, size_t>;  // and the strides of tokens and heads

Values values_of(const ValuesArgument& argument) {
  const auto [data, type] = argument;
  return {At{data}, type};
}

Norm norm_of(const NormArgument& argument) {
  const auto [weight, eps, bias, centered] = argument;
  return {values_of(weight), eps, values_of(bias), centered};
}

Cache cache_of(const CacheArgument& argument) {
  const auto [keys, values, type, num_query_heads, num_kv_heads, head_size, latent, key_stride,
              value_stride] = argument;
  const int value_size = latent ? latent : head_size;
  return {At{keys},  At{values}, type,   num_query_heads, num_kv_heads,
          head_size, value_size, latent, key_stride,      value_stride};
}

Routing routing_of(const RoutingArgument& argument) {
  const auto [chosen, sigmoid, renormalize, scale, bias, groups, chosen_groups, scores, logit_scale,
              logit_bias, expert_scales] = argument;
  return {chosen,        sigmoid, renormalize, scale,          At{bias},         groups,
          chosen_groups, scores,  logit_scale, At{logit_bias}, At{expert_scales}};
}

// One member's, of a stack's biases.
Values bias_of(const ValuesArgument& argument, const Matrix& stack, size_t index) {
  const auto [data, type] = argument;
  const size_t bytes = (1 + stack.gated) * stack.outputs * (type == Type::float32 ? 4 : 2);
  return {At{data ? data + index * bytes : 0}, type};
}

using RowsArgument = std::tuple<Address, size_t>;  // and their stride
using TablesArgument = std::tuple<int, int, Address, Address, Address, Address, Address, Address>;
using PiecesArgument = std::tuple<Address, size_t, size_t, int, int>;
using RecurrenceArgument = std::tuple<TablesArgument, RowsArgument, ValuesArgument, ValuesArgument,
                                      int, int, PiecesArgument, Address>;
using ScanArgument =
    std::tuple<PiecesArgument, PiecesArgument, int, int, int, int, Address, Address, RowsArgument>;

StateTables tables_of(const TablesArgument& argument) {
  const auto [chunks, state_pages, first_tokens, first_stores, starts, pages, sources, stores] =
      argument;
  return {chunks,     state_pages, At{first_tokens}, At{first_stores},
          At{starts}, At{pages},   At{sources},      At{stores}};
}

StatePieces pieces_of(const PiecesArgument& argument) {
  const auto [pool, page_stride, piece_stride, in_page, first] = argument;
  return {At{pool}, page_stride, piece_stride, in_page, first};
}

Recurrence recurrence_of(const RecurrenceArgument& argument) {
  const auto [tables, inputs, weight, bias, channels, taps, history, out] = argument;
  const auto [at, stride] = inputs;
  return {tables_of(tables),  At{at}, stride, values_of(weight), values_of(bias), channels, taps,
          pieces_of(history), At{out}};
}

Scan scan_of(const ScanArgument& argument, const NormArgument& norm) {
  const auto [matrices, terms, groups, heads, key_size, value_size, rates, bias, scratch] =
      argument;
  const auto [at, stride] = scratch;
  return {pieces_of(matrices), pieces_of(terms), groups,        heads,  key_size, value_size,
          At{rates},           At{bias},         norm_of(norm), At{at}, stride};
}

const Level& level_named(const std::string& name) {
  for (const Level* level : usable_levels()) {
    if (name == level->name) return *level;
  }
  throw nb::value_error(("level: this machine cannot run " + name).c_str());
}

// `Adapters` of interface.py, with each token's slot.
struct Adapters {
  explicit Adapters(const AdaptersArgument& argument) {
    std::tie(down, up, ranks, num_slots, num_members, first_outputs, rank, inputs, slots) =
        argument;
  }

  AdaptedRow row(const float* x, int token, int member) const {
    const int32_t *const all_slots = At{slots}, *const all_ranks = At{ranks};
    const int slot = all_slots[token];
    if (slot >= num_slots) throw nb::index_error("adapter slot out of range");
    if (slot < 0) return {x, 0, 0};
    return {x, size_t(slot) * num_members + member, all_ranks[slot]};
  }

  void apply(const Level& level, Pool& pool, const std::vector<AdaptedRow>& rows,
             float* out) const {
    const auto [data, type] = values_of(down);
    const int parts = first_outputs.size() - 1;
    std::vector<float> low(rows.size() * parts * rank);
    level.low_rank_update(pool, {data, At{up}, type, first_outputs.data(), parts, rank, inputs,
                                 rows.data(), int(rows.size()), low.data(), out});
  }

  ValuesArgument down;
  Address up, ranks, slots;
  int num_slots, num_members, rank, inputs;
  std::vector<int32_t> first_outputs;
};

class Kernels {
 public:
  Kernels(const std::string& name, int num_threads) : level(level_named(name)), pool(num_threads) {}

  size_t stack_bytes(const Matrix& matrix) const {
    return matrix.count * level.matrix_bytes(matrix);
  }

  // `previous` is the matrix that is used before this one.
  void place(Matrix& matrix, Address storage, Matrix* previous) {
    matrix.data = At{storage};
    if (!previous) return;
    previous->next = {storage, level.matrix_bytes(matrix), num_streams(matrix.format)};
  }

  void pack(const Matrix& stack, int index, Address values, Address scales) {
    level.pack(pool, member(stack, index), {At{values}, At{scales}});
  }

  void unpack(const Matrix& stack, int index, Address values, Address scales) {
    level.unpack(pool, member(stack, index), {At{values}, At{scales}});
  }

  void embed(const Matrix& matrix, Address ids, int count, Address out) {
    const int32_t* rows = At{ids};
    for (int i = 0; i < count; ++i) {
      if (rows[i] < 0 || rows[i] >= matrix.outputs) throw nb::index_error("token id out of range");
    }
    level.embed(pool, matrix, rows, count, At{out});
  }

  void norm(Address x, int rows, int width, NormArgument norm, Address out, bool adds) {
    level.norm(pool, At{x}, rows, width, norm_of(norm), At{out}, adds);
  }

  void post_norm(Address x, int rows, int width, NormArgument norm, Address residual) {
    level.post_norm(pool, At{x}, rows, width, norm_of(norm), At{residual});
  }

  // `norms` are the sum's, any two branches', and then one for each of `normed`.
  void add_branches(Address residual, Address first, Address second, int rows, int width,
                    std::vector<ValuesArgument> norms, float eps, Address scale,
                    std::vector<Address> normed) {
    if (normed.size() > Junction::kMaxNext) throw nb::value_error("add_branches: too many norms");
    size_t taken = 0;
    auto take = [&] { return Norm{values_of(norms.at(taken++)), eps, {}, false}; };
    Junction junction{At{residual}, At{first}, At{second}, rows, width, At{scale}, take()};
    if (second) junction.first_norm = take(), junction.second_norm = take();
    for (size_t next = 0; next < normed.size(); ++next) {
      junction.next_norms[next] = take(), junction.normed[next] = At{normed[next]};
    }
    level.add_branches(pool, junction);
  }

  void soft_cap(Address x, size_t count, float cap) { level.soft_cap(pool, At{x}, count, cap); }

  void linear(const Matrix& matrix, Address x, int rows, NormArgument norm, ValuesArgument bias,
              Address update, Activation activation, Address out, bool adds) {
    size_t width = 0;
    for (const Matrix* each = &matrix; each; each = each->rest) width += each->outputs;
    Product product{matrix, rows, At{x}, size_t(matrix.inputs), At{out}, width};
    product.norm = norm_of(norm), product.bias = values_of(bias), product.update = At{update};
    product.activation = activation, product.adds = adds;
    multiply({&product, 1});
    for (size_t first = 0; product.matrix.rest; multiply({&product, 1})) {
      const int count = product.matrix.outputs;
      const auto [biases, type] = bias;
      first += count, product.out += count, product.matrix = *product.matrix.rest;
      if (biases) product.bias.data = At{biases + first * (type == Type::float32 ? 4 : 2)};
      if (update) product.update += count;
    }
  }

  // `x` and `out` have a row for each token and member.
  void low_rank_update(const AdaptersArgument& argument, Address x, int tokens, Address out) {
    const Adapters adapters(argument);
    const float* inputs = At{x};
    std::vector<AdaptedRow> rows;
    for (int token = 0; token < tokens; ++token) {
      for (int member = 0; member < adapters.num_members; ++member, inputs += adapters.inputs) {
        rows.push_back(adapters.row(inputs, token, member));
      }
    }
    adapters.apply(level, pool, rows, At{out});
  }

  void linear_by_head(const Matrix& stack, HeadsArgument x, int rows, HeadsArgument out) {
    const auto [x_at, x_stride, x_head_stride] = x;
    const auto [out_at, out_stride, out_head_stride] = out;
    std::vector<Product> products;
    for (int head = 0; head < stack.count; ++head) {
      products.push_back({member(stack, head), rows, At{x_at}, x_stride, At{out_at}, out_stride});
      products.back().x += head * x_head_stride, products.back().out += head * out_head_stride;
    }
    multiply(products);
  }

  // `inner` and `results` have a row for each pair, in which each expert's pairs lie together.
  // So has `updates`, for either product in turn, if there are `adapters` for the two.
  // `shared` is any shared expert's output, and if that `is_weighed`, its logit ends each row.
  void experts(const Matrix& up, const Matrix& down, ValuesArgument up_bias,
               ValuesArgument down_bias, RoutingArgument rule, Activation activation, Address x,
               Address logits, int rows, Address inner, Address results, Address shared,
               bool is_weighed, const std::vector<AdaptersArgument>& adapters, Address updates,
               Address out) {
    const Routing routing = routing_of(rule);
    const float *const all_logits = At{logits}, *const all_shared = At{shared};
    const size_t num_logits = down.count + is_weighed;
    const Choices choices(pool, routing, all_logits, num_logits, rows, down.count);
    const size_t width = down.outputs, inner_width = down.inputs;
    float *const all_inner = At{inner}, *const all_results = At{results}, *const sums = At{out};
    std::vector<Product> ups, downs;
    for (int expert = 0; expert < down.count; ++expert) {
      const int first = choices.firsts[expert], count = choices.firsts[expert + 1] - first;
      if (!count) continue;
      float *const own_inner = all_inner + first * inner_width, *const own =
                                                                    all_results + first * width;
      ups.push_back({member(up, expert), count, At{x}, width, own_inner, inner_width});
      ups.back().x_rows = &choices.tokens[first], ups.back().activation = activation;
      downs.push_back({member(down, expert), count, own_inner, inner_width, own, width});
      ups.back().bias = bias_of(up_bias, up, expert);
      downs.back().bias = bias_of(down_bias, down, expert);
    }
    if (!adapters.empty()) adapt(ups, Adapters(adapters.at(0)), choices, At{updates});
    multiply(ups);
    if (!adapters.empty()) adapt(downs, Adapters(adapters.at(1)), choices, At{updates});
    multiply(downs);
    pool.run(rows, [&](int row) {
      const auto add = [&](const float* result, float share) {
        for (size_t i = 0; i < width; ++i) sums[row * width + i] += share * result[i];
      };
      for (int pair = row * routing.num_chosen; pair < (row + 1) * routing.num_chosen; ++pair) {
        add(all_results + choices.places[pair] * width, choices.shares[pair]);
      }
      if (!shared) return;
      const float logit = all_logits[(row + 1) * num_logits - 1];
      add(all_shared + row * width, is_weighed ? 1 / (1 + std::exp(-logit)) : 1);
    });
  }

  void rope_and_store(CacheArgument cache, Address qkv, Address rotation, Address slots, int tokens,
                      int rotary_size, NormArgument query_norm, NormArgument key_norm,
                      NormArgument value_norm, bool norms_by_head, bool has_gates, bool has_keys,
                      bool has_values, Address queries) {
    level.rope_and_store(pool, cache_of(cache),
                         {At{qkv}, At{rotation}, At{slots}, tokens, rotary_size,
                          norm_of(query_norm), norm_of(key_norm), norm_of(value_norm),
                          norms_by_head, has_gates, has_keys, has_values, At{queries}});
  }

  void store_latent(CacheArgument cache, Address queries, Address latents, Address rotation,
                    Address slots, size_t queries_stride, size_t latents_stride, int tokens,
                    int plain_size, NormArgument norm, Address out) {
    level.store_latent(pool, cache_of(cache),
                       {At{queries}, At{latents}, At{rotation}, At{slots}, queries_stride,
                        latents_stride, tokens, plain_size, norm_of(norm), At{out}});
  }

  void attend(CacheArgument cache, Address spans, int num_spans, Address readers, Address pages,
              int table_width, Address first_parts, int tokens, Address parts, int column,
              Address queries, float scale, float soft_cap, Address sinks, Address gates,
              size_t gates_token_stride, size_t gates_head_stride, Address out, bool rounds_weights,
              bool in_words) {
    level.attend(
        pool, cache_of(cache),
        {At{spans}, num_spans, At{readers}, At{pages}, table_width, column, At{first_parts}, tokens,
         At{queries}, scale, soft_cap, At{sinks}, At{gates}, gates_token_stride, gates_head_stride,
         At{parts}, At{out}, rounds_weights, in_words});
  }

  void attend_packed(Address qkv, Address pieces, int num_pieces, std::tuple<int, int, int> heads,
                     float scale, int reach, NormArgument query_norm, NormArgument key_norm,
                     Address rotation, int rotary_size, Address biases, int num_distances,
                     Address out) {
    const auto [num_query, num_kv, size] = heads;
    level.attend_packed(pool, {At{qkv}, At{pieces}, num_pieces, num_query, num_kv, size, scale,
                               reach, norm_of(query_norm), norm_of(key_norm), At{rotation},
                               rotary_size, At{biases}, num_distances, At{out}});
  }

  void short_conv(RecurrenceArgument layer) { level.short_conv(pool, recurrence_of(layer)); }

  void gated_delta(RecurrenceArgument layer, ScanArgument scan, NormArgument norm,
                   RowsArgument gates) {
    const auto [at, stride] = gates;
    level.gated_delta(pool, recurrence_of(layer), {scan_of(scan, norm), At{at}, stride});
  }

  void ssd(RecurrenceArgument layer, ScanArgument scan, NormArgument norm, Address skip,
           float min_step, float max_step) {
    level.ssd(pool, recurrence_of(layer), {scan_of(scan, norm), At{skip}, min_step, max_step});
  }

  void sample(Address logits, Address draws, int num_draws, int vocab_size, Address seen,
              Address bias, Address last_token_ids, Address scores, Address token_ids) {
    level.sample(pool, {At{logits}, At{draws}, num_draws, vocab_size, At{seen}, At{bias},
                        At{last_token_ids}, At{scores}, At{token_ids}});
  }

  const Level& level;
  Pool pool;

 private:
  // Works out the update of each product, of which every expert that was chosen has one.
  void adapt(std::vector<Product>& products, const Adapters& adapters, const Choices& choices,
             float* updates) {
    std::vector<AdaptedRow> rows;
    int expert = 0;
    for (Product& product : products) {
      while (choices.firsts[expert + 1] <= int(rows.size())) ++expert;
      product.update = updates + rows.size() * adapters.first_outputs.back();
      for (int i = 0; i < product.rows; ++i) {
        const float* x = product.x + (product.x_rows ? product.x_rows[i] : i) * product.x_stride;
        rows.push_back(adapters.row(x, choices.tokens[rows.size()], expert));
      }
    }
    adapters.apply(level, pool, rows, updates);
  }

  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };

  Matrix member(Matrix stack, size_t index) const {
    stack.data = static_cast<std::byte*>(stack.data) + index * level.matrix_bytes(stack);
    return stack;
  }

  // Gives each product its scratch space, and runs them all.
  void multiply(std::span<Product> products) {
    if (products.empty()) return;
    const auto lines_of = [&](const Product& product) {
      return level.scratch_bytes(product.matrix, product.rows) / sizeof(CacheLine);
    };
    size_t lines = 0;
    for (const Product& product : products) lines += lines_of(product);
    if (scratch_.size() < lines) scratch_ = std::vector<CacheLine>(lines);
    CacheLine* next = scratch_.data();
    for (Product& product : products) product.scratch = next, next += lines_of(product);
    pool.expect(products[0].matrix.next);
    level.linear(pool, products.data(), products.size());
  }

  std::vector<CacheLine> scratch_;
};

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model lives until the interpreter ends
  m.attr("PAGE_SIZE") = kPageSize;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.attr("PIECE_QUERIES") = kPieceQueries;
  m.attr("MAX_TAPS") = kMaxTaps;
  m.def("levels", [] {
    std::vector<std::string> names;
    for (const Level* level : usable_levels()) names.push_back(level->name);
    return names;
  });
  nb::enum_<Type>(m, "Type")
      .value("float32", Type::float32)
      .value("float16", Type::float16)
      .value("bfloat16", Type::bfloat16)
      .value("fp8_e4m3", Type::fp8_e4m3)
      .value("fp8_e5m2", Type::fp8_e5m2);
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("int16", Format::int16)
      .value("int8_weights", Format::int8_weights)
      .value("int8_dynamic", Format::int8_dynamic)
      .value("int8_groups", Format::int8_groups)
      .value("int4_groups", Format::int4_groups)
      .value("fp8_groups", Format::fp8_groups)
      .value("fp4_groups", Format::fp4_groups)
      .value("q4_0", Format::q4_0)
      .value("q4_1", Format::q4_1)
      .value("q5_0", Format::q5_0)
      .value("q5_1", Format::q5_1)
      .value("q2_k", Format::q2_k)
      .value("q3_k", Format::q3_k)
      .value("q4_k", Format::q4_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k)
      .value("mxfp4", Format::mxfp4)
      .value("q8_0", Format::q8_0)
      .value("iq4_nl", Format::iq4_nl)
      .value("iq4_xs", Format::iq4_xs);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu2", Activation::relu2)
      .value("clamped_silu", Activation::clamped_silu);
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__",
           [](Matrix* self, Format format, int outputs, int inputs, int group, bool gated,
              int count) {
             new (self) Matrix{format, outputs, inputs, group, gated, count, nullptr};
           })
      .def(
          "continue_with", [](Matrix& self, const Matrix& rest) { self.rest = &rest; },
          nb::keep_alive<1, 2>());
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("level", [](const Kernels& self) { return self.level.name; })
      .def_prop_ro("num_threads", [](const Kernels& self) { return self.pool.num_threads(); })
      .def("stack_bytes", &Kernels::stack_bytes)
      .def("place", &Kernels::place, nb::arg(), nb::arg(), nb::arg().none())
      .def("pack", &Kernels::pack)
      .def("unpack", &Kernels::unpack)
      .def("embed", &Kernels::embed)
      .def("norm", &Kernels::norm)
      .def("post_norm", &Kernels::post_norm)
      .def("add_branches", &Kernels::add_branches)
      .def("soft_cap", &Kernels::soft_cap)
      .def("linear", &Kernels::linear)
      .def("low_rank_update", &Kernels::low_rank_update)
      .def("linear_by_head", &Kernels::linear_by_head)
      .def("experts", &Kernels::experts)
      .def("rope_and_store", &Kernels::rope_and_store)
      .def("store_latent", &Kernels::store_latent)
      .def("attend", &Kernels::attend)
      .def("attend_packed", &Kernels::attend_packed)
      .def("short_conv", &Kernels::short_conv)
      .def("gated_delta", &Kernels::gated_delta)
      .def("ssd", &Kernels::ssd)
      .def("sample", &Kernels::sample);
}
