// How a matrix lies in memory: writing it, and reading it back whole or as embeddings.
#pragma once

#include "coded.h"
#include "fp4.h"

#ifdef SAPWOOD_AMX
#include "amx.h"
#endif

namespace sapwood {
namespace {

// Calls `use` with the dot that multiplies by a format.
INLINE auto with_dot(Format format, auto use) {
  if (format == Format::float32) return use(FloatDot<float>{});
  if (format == Format::float16) return use(FloatDot<Half>{});
  if (format == Format::int16) return use(WordDot{});
  if (format == Format::int8_weights) return use(Int16Dot{});
  if (format == Format::int8_groups) return use(GroupedInt8Dot{});
  if (format == Format::int4_groups) return use(Int4Dot{});
  if (format == Format::fp8_groups) return use(Fp8Dot{});
  if (format == Format::fp4_groups) return use(Fp4Dot{});
  if (is_coded(format)) {
    const Coding coding = coding_of(format);
    if (coding.is_wide()) return use(ScaledDot<true>{});
    if (!coding.is_k_quant()) return use(ScaledDot<false>{});
    return coding.group == 16 ? use(KQuantDot<16>{}) : use(KQuantDot<32>{});
  }
#ifdef SAPWOOD_AMX
  if (format == Format::int8_dynamic) return use(Amx<Int8Dot>{});
  return use(Amx<BFloatDot>{});
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  if (format == Format::int8_dynamic) return use(CrossedInt8Dot{});
  return use(BFloatDot{});
#else
  if (format == Format::int8_dynamic) return use(Int8Dot{});
  return use(BFloatDot{});
#endif
}

// | panel 0 | panel 1 | ... | [panels][groups][kPanelWidth] of scales, if there are any |
//
// Both dimensions are padded with zeros. A gated panel holds a vector of gates and then the
// vector that they gate. GGUF's types keep each half of the panels apart: see `CodedPanel`.
template <class D>
struct Panels {
  static constexpr int kStreams = D::kScales == Scales::coded ? num_streams(Format::q4_0) : 1;

  explicit Panels(const Matrix& matrix)
      : matrix(matrix),
        outputs_each(matrix.gated ? kLanes : kPanelWidth),
        count(ceil_div(matrix.outputs, outputs_each)),
        inputs(ceil_div(matrix.inputs, kLineInputs<D>) * kLineInputs<D>),
        depth(D::kScales == Scales::coded ? coded_bytes(matrix) : inputs / D::kInputsEach),
        group(matrix.group < matrix.inputs ? matrix.group : inputs),
        groups(scale_words(inputs)) {}

  static int coded_bytes(const Matrix& matrix) {
    const Coding coding = coding_of(matrix.format);
    return matrix.inputs / coding.span * coding.bytes();
  }

  // For so many of a column's inputs.
  int scale_words(int width) const {
    if (D::kScales == Scales::by_byte) return 1 + ceil_div(width, 4 * group);
    if (D::kScales == Scales::by_group) return ceil_div(width, group);
    return D::kScales == Scales::by_output;
  }

  // Of one panel, in each stream.
  size_t bytes_each() const { return depth * sizeof(typename D::Weight) * kPanelWidth / kStreams; }
  size_t bytes() const { return count * (kStreams * bytes_each() + 4 * groups * kPanelWidth); }

  D::Weight* weights(size_t panel) const {
    return static_cast<D::Weight*>(matrix.data) + panel * depth * kPanelWidth / kStreams;
  }
  CodedPanel strips(size_t panel) const { return {weights(panel), count * bytes_each()}; }
  uint32_t* scales(size_t panel) const {
    return reinterpret_cast<uint32_t*>(weights(count)) + panel * groups * kPanelWidth;
  }

  // The row of the source that is a panel's column, or -1 for padding.
  int source_row(int panel, int column) const {
    const int output = panel * outputs_each + column % outputs_each;
    return output < matrix.outputs ? output + column / outputs_each * matrix.outputs : -1;
  }

  const Matrix& matrix;
  int outputs_each, count, inputs;
  int depth;  // `Weight`s in a column
  int group, groups;
};

size_t matrix_bytes(const Matrix& matrix) {
  return whole_lines(
      with_dot(matrix.format, [&]<class D>(D) { return Panels<D>(matrix).bytes(); }));
}

// Copies into a panel or, if not `Packs`, out of it, flipping some bits. Nothing is rounded.
template <bool Packs, size_t Size>
INLINE void transfer_word(void* packed, void* plain, uint32_t flipped = 0) {
  uint32_t word = 0;
  std::memcpy(&word, Packs ? plain : packed, Size);
  word ^= flipped;
  std::memcpy(Packs ? packed : plain, &word, Size);
}

template <bool Packs, class D>
void transfer_panel(const Panels<D> panels, int panel, Unpacked plain) {
  using Weight = D::Weight;
  constexpr uint32_t kOffsets = D::kWeightOffset * 0x01010101u;  // adding 128 flips the top bit
  constexpr int kRun = kLineSteps * D::kDepth;  // of each row at a time, to stay in the first cache
  const int width = ceil_div(panels.matrix.inputs, D::kInputsEach);
  const int groups = panels.scale_words(panels.matrix.inputs);
  ptrdiff_t rows[kPanelWidth];
  for (int column = 0; column < kPanelWidth; ++column)
    rows[column] = panels.source_row(panel, column);
  for (int first = 0; first < width; first += kRun) {
    for (unsigned column = 0; column < kPanelWidth; ++column) {
      if (rows[column] < 0) continue;
      Weight* values = static_cast<Weight*>(plain.values) + rows[column] * width + first;
      Weight* w = panels.weights(panel) + D::place(first, column);
      if (first + kRun <= width) {
#pragma GCC unroll 16
        for (int i = 0; i < kRun; i += D::kDepth) {
          transfer_word<Packs, D::kDepth * sizeof *w>(w + D::place(i, 0), values + i, kOffsets);
        }
      } else {
#pragma GCC unroll 1
        for (int i = 0; i < width - first; ++i) {
          transfer_word<Packs, sizeof *w>(w + D::place(i, 0), values + i, kOffsets);
        }
      }
    }
  }
  for (int column = 0; column < kPanelWidth; ++column) {
    for (int group = 0; rows[column] >= 0 && group < groups; ++group) {
      transfer_word<Packs, 4>(panels.scales(panel) + group * kPanelWidth + column,
                              plain.scales + rows[column] * groups + group);
    }
  }
}

template <bool Packs>
void transfer(Pool& pool, const Matrix& matrix, Unpacked plain) {
  with_dot(matrix.format, [&]<class D>(D) {
    const Panels<D> panels(matrix);
    pool.run(panels.count, [&](int panel) {
      if (Packs) {  // for the padding
        for (int stream = 0; stream < panels.kStreams; ++stream) {
          std::memset(panels.weights(stream * panels.count + panel), D::kWeightOffset,
                      panels.bytes_each());
        }
        std::memset(panels.scales(panel), 0, 4 * panels.groups * kPanelWidth);
      }
      if constexpr (D::kScales == Scales::coded) {
        for (int column = 0; column < kPanelWidth; ++column) {
          const int row = panels.source_row(panel, column);
          if (row < 0) continue;
          transfer_coded<Packs>(matrix, panels.strips(panel), column, plain.values, row);
        }
      } else {
        transfer_panel<Packs>(panels, panel, plain);
      }
    });
  });
}

// A vector of one column's weights, as the numbers that they stand for.
template <class D>
Floats read_column(const Panels<D>& panels, int panel, int column, int first) {
  const auto* w = panels.weights(panel);
  if constexpr (D::kScales == Scales::none) {
    typename D::Weight run[kLanes];
    for (int i = 0; i < kLanes; ++i) run[i] = w[D::place(first + i, column)];
    return load_floats(run);
  } else if constexpr (D::kScales == Scales::by_byte) {
    Floats values;
    for (int i = 0; i < kLanes; ++i) {
      values[i] = D::value(w, panels.scales(panel), first / panels.group, first + i, column);
    }
    return values;
  } else {
    const Bits word = broadcast(panels.scales(panel) + first / panels.group * kPanelWidth + column);
    Floats values;
    if constexpr (D::kScales == Scales::by_output) {
      for (int i = 0; i < kLanes; ++i) values[i] = w[D::place(first + i, column)];
      return (values - float{D::kWeightOffset}) * Floats(word);
    } else {
      for (int i = 0; i < kLanes; ++i) values[i] = D::value(w, first + i, column);
      return (values - D::zero_of(word)) * D::scale_of(word);
    }
  }
}

// Reading rows from the panels spares a tied model a second copy of its largest matrix.
void embed(Pool& pool, const Matrix& matrix, const int32_t* ids, int count, float* out) {
  with_dot(matrix.format, [&]<class D>(D) {
    const Panels<D> panels(matrix);
    pool.run(count, [&](size_t token) {
      const int panel = ids[token] / kPanelWidth, column = ids[token] % kPanelWidth;
      if constexpr (D::kScales == Scales::coded) {
        read_coded(matrix, panels.strips(panel), column, out + token * matrix.inputs);
      } else {
        for (int i = 0; i < matrix.inputs; i += kLanes) {
          const Floats values = read_column(panels, panel, column, i);
          store_floats(out + token * matrix.inputs + i, values, matrix.inputs - i);
        }
      }
    });
  });
}

}  // namespace
}  // namespace sapwood
