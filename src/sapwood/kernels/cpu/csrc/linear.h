// A linear layer, with the norm before it and the bias, gate and residual after it.
//
// First the rows are normed and converted into tiles. Then each task takes one panel through a
// block of tiles. The block stays in the second-level cache while the panels stream past it.
#pragma once

#include "norm.h"
#include "packing.h"

namespace sapwood {
namespace {

constexpr int kBlockBytes = 256 << 10;
// With fewer tiles in a block, memory cannot deliver a panel while the one before it is in use.
constexpr int kMinBlockTiles = 4;
constexpr int kMaxBlockTiles = 16;
// How far ahead a single tile asks for weights: about the latency of memory times its rate.
constexpr int kStreamAheadBytes = 1024;

// The scratch space: | tile 0 | tile 1 | ... | [tiles][groups][D::kTileRows] of GroupScale |
template <class D>
struct Tiles {
  Tiles(const Panels<D>& panels, int rows, void* scratch)
      : count(ceil_div(rows, D::kTileRows)),
        lines_each(panels.inputs / kLineInputs<D> * D::kTileRows),
        scales_each(D::kGroup ? ceil_div(panels.inputs, max(D::kGroup, 1)) * D::kTileRows : 0),
        start(static_cast<Line*>(scratch)) {}

  size_t bytes_each() const {
    return lines_each * sizeof(Line) + scales_each * sizeof(GroupScale<D>);
  }
  Line* lines(size_t tile) const { return start + tile * lines_each; }
  GroupScale<D>* scales(size_t tile) const {
    return reinterpret_cast<GroupScale<D>*>(lines(count)) + tile * scales_each;
  }

  int count, lines_each, scales_each;
  Line* start;
};

size_t scratch_bytes(const Matrix& matrix, int rows) {
  return with_dot(matrix.format, [&]<class D>(D) {
    const Tiles<D> tiles(Panels<D>(matrix), rows, nullptr);
    return tiles.count * tiles.bytes_each();
  });
}

template <class D>
void convert_row(const NormedRow& x, int inputs, Line* row, GroupScale<D>* scales) {
  if constexpr (D::kGroup) {
    for (int first = 0; first < inputs; first += D::kGroup, scales += D::kTileRows) {
      const int count = min(D::kGroup, inputs - first);
      Floats group[D::kGroup / kLanes];
      for (int i = 0; i < count; i += kLanes) group[i / kLanes] = x.at(first + i);
      round_group(group, count, row + first / kLineInputs<D> * D::kTileRows, *scales);
    }
  } else {
    for (int i = 0; i < inputs; i += kLanes) store_floats(input_at<D>(row, i), x.at(i));
  }
}

// A tile times a panel, short of the weights' own scales.
template <class D, int Rows>
[[gnu::noinline]] void multiply_panel(Floats (*out)[2], const Line* x, const GroupScale<D>* scales,
                                      const typename D::Weight* w, int inputs, Prefetch prefetch) {
  typename D::Sum sums[Rows][2];
  if constexpr (D::kGroup) {
    for_each_sum<Rows>([&](int row, int half) { out[row][half] = Floats{}; });
    for (; inputs > 0; inputs -= D::kGroup) {
      for_each_sum<Rows>([&](int row, int half) {
        sums[row][half] = Ints{} + (D::kWeightOffset ? scales[row].offset : 0);
      });
      const int lines = min(D::kGroup, inputs) / kLineInputs<D>;
      multiply_group<D>(sums, x, scales, lines, w, prefetch);
      for_each_sum<Rows>([&](int row, int half) {
        out[row][half] += __builtin_convertvector(sums[row][half], Floats) * scales[row].scale;
      });
      x += lines * D::kTileRows, scales += D::kTileRows, w += D::kGroup * kPanelWidth;
    }
  } else {
    for_each_sum<Rows>([&](int row, int half) { sums[row][half] = Floats{}; });
    multiply<D>(sums, x, inputs / kLineInputs<D> * kLineSteps, w, D::kStepWeights, prefetch);
    for_each_sum<Rows>([&](int row, int half) { out[row][half] = sums[row][half]; });
  }
}

template <class D>
INLINE void multiply_tile(D, int rows, auto... arguments) {
  with_rows<D::kTileRows>(rows, [&]<int Rows>() { multiply_panel<D, Rows>(arguments...); });
}

// What follows the product, for one panel.
class Finish {
 public:
  template <class D>
  Finish(const Panels<D>& panels, int panel, const Product& product)
      : product_(product),
        gated_(panels.matrix.gated),
        width_(panels.matrix.outputs),
        first_(panel * panels.outputs_each) {
    for (int half = 0; half < 2; ++half) {
      scale_[half] = D::kGroup ? load_floats(panels.scales(panel) + half * kLanes) : splat(1);
      const int row = panels.source_row(panel, half * kLanes);
      if (product.bias.data && row >= 0) {
        bias_[half] = load_floats(product.bias, row, width_ - row % width_);
      }
    }
  }

  void write(size_t row, const Floats (&sums)[2]) const {
    const Floats a = sums[0] * scale_[0] + bias_[0], b = sums[1] * scale_[1] + bias_[1];
    if (gated_) return write(row, first_, a * b / (1 + exp2(min(splat(127), a * -kLog2E))));
    write(row, first_, a);
    write(row, first_ + kLanes, b);
  }

 private:
  INLINE void write(size_t row, int output, Floats y) const {
    float* out = product_.out + row * width_ + output;
    store_floats(out, product_.adds ? y + load_floats(out, width_ - output) : y, width_ - output);
  }

  const Product& product_;
  bool gated_;
  int width_, first_;
  Floats scale_[2], bias_[2] = {};
};

template <class D>
void linear_with(Pool& pool, const Matrix& matrix, const Product& product) {
  const Panels<D> panels(matrix);
  const Tiles<D> tiles(panels, product.rows, product.scratch);
  pool.run(product.rows, [&](size_t row) {
    const NormedRow x(product.x + row * matrix.inputs, matrix.inputs, product.norm);
    const int tile = row / D::kTileRows, place = row % D::kTileRows;
    convert_row<D>(x, panels.inputs, tiles.lines(tile) + place, tiles.scales(tile) + place);
  });

  const int fitting = kBlockBytes / tiles.bytes_each();
  const int num_blocks = ceil_div(tiles.count, min(max(fitting, kMinBlockTiles), kMaxBlockTiles));
  pool.run(num_blocks * panels.count, [&](int task) {
    const int block = task / panels.count, panel = task % panels.count;
    const int first = block * tiles.count / num_blocks,
              end = (block + 1) * tiles.count / num_blocks;
    const auto* w = panels.weights(panel);
    // Several tiles each fetch a share of the next panel, so that memory is busy all the time.
    const int stride = ceil_div(kLineBytes, end - first);
    const auto* ahead = reinterpret_cast<const std::byte*>(w);
    ahead += end - first == 1 ? kStreamAheadBytes : panels.bytes_each();
    const Finish finish(panels, panel, product);
    for (int tile = first; tile < end; ++tile, ahead += panels.bytes_each() / kLineBytes * stride) {
      const int rows = min(D::kTileRows, product.rows - tile * D::kTileRows);
      Floats sums[D::kTileRows][2];
      multiply_tile(D{}, rows, +sums, tiles.lines(tile), tiles.scales(tile), w, panels.inputs,
                    Prefetch{ahead, stride});
      for (int row = 0; row < rows; ++row) finish.write(tile * D::kTileRows + row, sums[row]);
    }
  });
}

void linear(Pool& pool, const Matrix& matrix, const Product& product) {
  with_dot(matrix.format, [&]<class D>(D) { linear_with<D>(pool, matrix, product); });
}

}  // namespace
}  // namespace sapwood
