// The Python module. Tensors arrive as addresses, so it needs nothing of PyTorch's.
//
// Calls keep the GIL: they are short, and it guards the pool and the scratch space.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "detect.h"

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
using NormArgument = std::tuple<Address, Type, float>;
using CacheArgument = std::tuple<Address, Address, Type, int, int, int>;

Values values_of(const ValuesArgument& argument) {
  const auto [data, type] = argument;
  return {At{data}, type};
}

Norm norm_of(const NormArgument& argument) {
  const auto [weight, type, eps] = argument;
  return {{At{weight}, type}, eps};
}

Cache cache_of(const CacheArgument& argument) {
  const auto [keys, values, type, num_query_heads, num_kv_heads, head_size] = argument;
  return {At{keys}, At{values}, type, num_query_heads, num_kv_heads, head_size};
}

const Level& level_named(const std::string& name) {
  for (const Level* level : usable_levels()) {
    if (name == level->name) return *level;
  }
  throw nb::value_error(("level: this machine cannot run " + name).c_str());
}

class Kernels {
 public:
  Kernels(const std::string& name, int num_threads) : level(level_named(name)), pool(num_threads) {}

  void pack(Matrix& matrix, Address storage, ValuesArgument source, Matrix* previous) {
    matrix.data = At{storage};
    if (previous) {
      previous->next_data = matrix.data;
      previous->next_bytes = level.matrix_bytes(matrix);
    }
    level.pack(pool, matrix, values_of(source));
  }

  void embed(const Matrix& matrix, Address ids, int count, Address out) {
    const int32_t* rows = At{ids};
    for (int i = 0; i < count; ++i) {
      if (rows[i] < 0 || rows[i] >= matrix.outputs) throw nb::index_error("token id out of range");
    }
    level.embed(pool, matrix, rows, count, At{out});
  }

  void norm(Address x, int rows, int width, NormArgument norm, Address out) {
    level.norm(pool, At{x}, rows, width, norm_of(norm), At{out});
  }

  void linear(const Matrix& matrix, Address x, int rows, NormArgument norm, ValuesArgument bias,
              Address out, bool adds) {
    const size_t lines = level.scratch_bytes(matrix, rows) / sizeof(CacheLine) + 1;
    if (scratch_.size() < lines) scratch_ = std::vector<CacheLine>(lines);
    pool.expect(matrix.next_data, matrix.next_bytes);
    level.linear(pool, matrix,
                 {At{x}, rows, norm_of(norm), values_of(bias), At{out}, adds, scratch_.data()});
  }

  void rope_and_store(CacheArgument cache, Address qkv, Address rotation, Address slots, int tokens,
                      NormArgument query_norm, NormArgument key_norm, Address queries) {
    level.rope_and_store(pool, cache_of(cache),
                         {At{qkv}, At{rotation}, At{slots}, tokens, norm_of(query_norm),
                          norm_of(key_norm), At{queries}});
  }

  void attend(CacheArgument cache, Address spans, int num_spans, Address readers, Address pages,
              Address first_parts, int tokens, Address parts, Address queries, float scale,
              int window, Address out) {
    level.attend(pool, cache_of(cache),
                 {At{spans}, num_spans, At{readers}, At{pages}, At{first_parts}, tokens,
                  At{queries}, scale, window, At{parts}, At{out}});
  }

  void sample(Address logits, Address draws, int num_draws, int vocab_size, Address seen,
              Address bias, Address last_token_ids, Address scores, Address token_ids) {
    level.sample(pool, {At{logits}, At{draws}, num_draws, vocab_size, At{seen}, At{bias},
                        At{last_token_ids}, At{scores}, At{token_ids}});
  }

  const Level& level;
  Pool pool;

 private:
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };
  std::vector<CacheLine> scratch_;
};

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model lives until the interpreter ends
  m.attr("PAGE_SIZE") = kPageSize;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.def("levels", [] {
    std::vector<std::string> names;
    for (const Level* level : usable_levels()) names.push_back(level->name);
    return names;
  });
  nb::enum_<Type>(m, "Type")
      .value("float32", Type::float32)
      .value("float16", Type::float16)
      .value("bfloat16", Type::bfloat16);
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("int8_weights", Format::int8_weights)
      .value("int8_dynamic", Format::int8_dynamic);
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", [](Matrix* self, Format format, int outputs, int inputs, bool gated) {
        new (self) Matrix{format, outputs, inputs, gated, nullptr};
      });
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("level", [](const Kernels& self) { return self.level.name; })
      .def_prop_ro("num_threads", [](const Kernels& self) { return self.pool.num_threads(); })
      .def("matrix_bytes", [](const Kernels& self,
                              const Matrix& matrix) { return self.level.matrix_bytes(matrix); })
      .def("pack", &Kernels::pack, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("embed", &Kernels::embed)
      .def("norm", &Kernels::norm)
      .def("linear", &Kernels::linear)
      .def("rope_and_store", &Kernels::rope_and_store)
      .def("attend", &Kernels::attend)
      .def("sample", &Kernels::sample);
}
