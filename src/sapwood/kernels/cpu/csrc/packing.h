// How a matrix lies in memory: writing it, and reading rows back as embeddings.
#pragma once

#include "groups.h"

#ifdef SAPWOOD_AMX
#include "amx.h"
#endif

namespace sapwood {
namespace {

// Calls `use` with the dot that multiplies by a format.
INLINE auto with_dot(Format format, auto use) {
  if (format == Format::float32) return use(FloatDot<float>{});
  if (format == Format::float16) return use(FloatDot<Half>{});
  if (format == Format::int8_weights) return use(Int16Dot{});
#ifdef SAPWOOD_AMX
  if (format == Format::int8_dynamic) return use(Amx<Int8Dot>{});
  return use(Amx<BFloatDot>{});
#else
  if (format == Format::int8_dynamic) return use(Int8Dot{});
  return use(BFloatDot{});
#endif
}

// | panel 0 | panel 1 | ... | each panel's scales, if the weights are integers |
//
// Both dimensions are padded with zeros. A gated panel holds a vector of gates and then the
// vector that they gate.
template <class D>
struct Panels {
  explicit Panels(const Matrix& matrix)
      : matrix(matrix),
        outputs_each(matrix.gated ? kLanes : kPanelWidth),
        count(ceil_div(matrix.outputs, outputs_each)),
        inputs(ceil_div(matrix.inputs, kLineInputs<D>) * kLineInputs<D>) {}

  size_t bytes_each() const { return size_t(inputs) * kPanelWidth * sizeof(typename D::Weight); }
  size_t bytes() const { return count * (bytes_each() + (D::kGroup ? 4 * kPanelWidth : 0)); }

  D::Weight* weights(size_t panel) const {
    return static_cast<D::Weight*>(matrix.data) + panel * inputs * kPanelWidth;
  }
  float* scales(int panel) const {
    return reinterpret_cast<float*>(weights(count)) + panel * kPanelWidth;
  }

  // The row of the source that is a panel's column, or -1 for padding.
  int source_row(int panel, int column) const {
    const int output = panel * outputs_each + column % outputs_each;
    return output < matrix.outputs ? output + column / outputs_each * matrix.outputs : -1;
  }

  const Matrix& matrix;
  int outputs_each, count, inputs;
};

size_t matrix_bytes(const Matrix& matrix) {
  return whole_lines(
      with_dot(matrix.format, [&]<class D>(D) { return Panels<D>(matrix).bytes(); }));
}

template <class D>
void pack_column(const Panels<D>& panels, int panel, int column, Values source) {
  using Weight = D::Weight;
  const int row = panels.source_row(panel, column), width = row < 0 ? 0 : panels.matrix.inputs;
  const auto vector_at = [&](int i) {
    return load_floats(source, size_t(row) * width + i, width - i);
  };
  float scale = 1;
  if constexpr (D::kGroup) panels.scales(panel)[column] = scale = scale_for(width, 127, vector_at);
  for (int i = 0; i < panels.inputs; i += kLanes) {
    Weight run[kLanes];
    if constexpr (D::kGroup) {
      const Ints rounded = nearest(vector_at(i) / scale) + D::kWeightOffset;
      store(run, __builtin_convertvector(rounded, Vector<Weight>));
    } else {
      store_floats(run, vector_at(i));
    }
    Weight* to = panels.weights(panel) + D::place(i, column);
    for (int j = 0; j < kLanes; j += D::kDepth) {
      std::memcpy(to + D::place(j, 0), run + j, D::kDepth * sizeof(Weight));
    }
  }
}

void pack(Pool& pool, const Matrix& matrix, Values source) {
  with_dot(matrix.format, [&]<class D>(D) {
    const Panels<D> panels(matrix);
    pool.run(panels.count, [&](int panel) {
      for (int column = 0; column < kPanelWidth; ++column)
        pack_column(panels, panel, column, source);
    });
  });
}

// Reading rows from the panels spares a tied model a second copy of its largest matrix.
void embed(Pool& pool, const Matrix& matrix, const int32_t* ids, int count, float* out) {
  with_dot(matrix.format, [&]<class D>(D) {
    const Panels<D> panels(matrix);
    pool.run(count, [&](size_t token) {
      const int panel = ids[token] / kPanelWidth, column = ids[token] % kPanelWidth;
      for (int i = 0; i < matrix.inputs; i += kLanes) {
        typename D::Weight run[kLanes];
        for (int j = 0; j < kLanes; ++j) run[j] = panels.weights(panel)[D::place(i + j, column)];
        Floats values;
        if constexpr (D::kGroup) {
          for (int j = 0; j < kLanes; ++j) values[j] = run[j] - D::kWeightOffset;
          values *= panels.scales(panel)[column];
        } else {
          values = load_floats(run);
        }
        store_floats(out + token * matrix.inputs + i, values, matrix.inputs - i);
      }
    });
  });
}

}  // namespace
}  // namespace sapwood
