// A linear layer, with the norm before it and the bias, activation and residual after it.
//
// First the rows are normed and converted into tiles. Then each task takes one panel through a
// block of tiles. The block stays in the second-level cache while the panels stream past it.
// Several products, such as a layer's experts, share out their tasks together.
#pragma once

#include <algorithm>

#include "activation.h"
#include "norm.h"
#include "packing.h"

namespace sapwood {
namespace {

constexpr int kBlockBytes = 256 << 10;
// With fewer tiles in a block, memory cannot deliver a panel while the one before it is in use.
constexpr int kMinBlockTiles = 4;
constexpr int kMaxBlockTiles = 32;
// How far ahead a single tile asks for weights: about the latency of memory times its rate.
constexpr int kStreamAheadBytes = 2048;

// The scratch space: | tile 0 | tile 1 | ... | [tiles][groups][D::kTileRows] of GroupScale |
template <class D>
struct Tiles {
  static constexpr int kStep = D::kScales == Scales::coded ? kRowsTogether : 1;  // of a tile's rows

  Tiles(const Panels<D>& panels, int rows, void* scratch)
      : count(ceil_div(rows, D::kTileRows)),
        rows_each(ceil_div(rows, max(count, 1) * kStep) * kStep),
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

  // Tiles are evenly filled: each fetches an equal share of the next panel, so none may be quick.
  int count, rows_each, lines_each, scales_each;
  Line* start;
};

size_t scratch_bytes(const Matrix& matrix, int rows) {
  return with_dot(matrix.format, [&]<class D>(D) {
    const Tiles<D> tiles(Panels<D>(matrix), rows, nullptr);
    return whole_lines(tiles.count * tiles.bytes_each());
  });
}

template <class D>
void convert_row(const Floats* x, int inputs, Line* row, GroupScale<D>* scales) {
  if constexpr (D::kGroup) {
    for (int first = 0; first < inputs; first += D::kGroup, scales += D::kTileRows) {
      round_group(x + first / kLanes, min(D::kGroup, inputs - first),
                  row + first / kLineInputs<D> * D::kTileRows, *scales);
    }
  } else {
    for (int i = 0; i < inputs; i += kLanes) D::store_inputs(input_at<D>(row, i), x[i / kLanes]);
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
        out[row][half] += floats_of(sums[row][half]) * scales[row].scale;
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
      const uint32_t* scales = panels.scales(panel) + half * kLanes;
      scale_[half] = D::kScales == Scales::by_output ? load<Floats>(scales) : splat(1);
      const int row = panels.source_row(panel, half * kLanes);
      if (product.bias.data && row >= 0) {
        bias_[half] = load_floats(product.bias, row, width_ - row % width_);
      }
    }
  }

  // Rows lie far apart, so each write would otherwise wait for memory.
  INLINE void prefetch(size_t row) const {
    const float* out = product_.out + row * product_.out_stride + first_;
    __builtin_prefetch(out, 1);
    if (!gated_) __builtin_prefetch(out + kLanes, 1);
  }

  // One copy serves every format.
  [[gnu::noinline]] void write_tile(int first_row, int rows, const Floats (*sums)[2]) const {
    const bool is_usual = !product_.update && first_ + (gated_ ? 1 : 2) * kLanes <= width_ &&
                          product_.activation == (gated_ ? Activation::silu : Activation::none);
    if (is_usual && gated_) return write_usual<true>(first_row, rows, sums);
    if (is_usual) return write_usual<false>(first_row, rows, sums);
    for (int row = 0; row < rows; ++row) write(first_row + row, sums[row]);
  }

 private:
  // What `write` does for most panels, in a loop so short that many rows are on their way at once.
  template <bool Gated>
  INLINE void write_usual(size_t first_row, int rows, const Floats (*sums)[2]) const {
    const size_t stride = product_.out_stride;
    const bool adds = product_.adds;
    float* out = product_.out + first_row * stride + first_;
    for (int row = 0; row < rows; ++row, out += stride) {
      Floats y[] = {sums[row][0] * scale_[0] + bias_[0], sums[row][1] * scale_[1] + bias_[1]};
      if (Gated) y[0] = activate(Activation::silu, y[0], y[1]);
      for (int i = 0; i < (Gated ? 1 : 2); ++i) {
        store(out + i * kLanes, adds ? y[i] + load_floats(out + i * kLanes) : y[i]);
      }
    }
  }

  INLINE void write(size_t row, const Floats (&sums)[2]) const {
    Floats a = sums[0] * scale_[0] + bias_[0], b = sums[1] * scale_[1] + bias_[1];
    if (product_.update) [[unlikely]]
      a += update(row, 0), b += update(row, 1);
    const Activation activation = product_.activation;
    if (gated_) return write(row, first_, activate(activation, a, b));
    if (activation != Activation::none) {
      a = activate(activation, a, splat(1)), b = activate(activation, b, splat(1));
    }
    write(row, first_, a);
    write(row, first_ + kLanes, b);
  }

  [[gnu::noinline]] Floats update(size_t row, int half) const {
    const int output = gated_ ? first_ : first_ + half * kLanes;
    const size_t line = gated_ ? 2 * row + half : row;
    return load_floats(product_.update + line * product_.out_stride + output, width_ - output);
  }

  INLINE void write(size_t row, int output, Floats y) const {
    float* out = product_.out + row * product_.out_stride + output;
    store_floats(out, product_.adds ? y + load_floats(out, width_ - output) : y, width_ - output);
  }

  const Product& product_;
  bool gated_;
  int width_, first_;
  Floats scale_[2], bias_[2] = {};
};

// One product's tasks.
template <class D>
class Linear {
 public:
  explicit Linear(const Product& product)
      : product_(product), panels_(product.matrix), tiles_(panels_, product.rows, product.scratch) {
    const int fitting = kBlockBytes / tiles_.bytes_each();
    const int least = D::kScales == Scales::coded ? 1 : kMinBlockTiles;  // those tiles are tall
    num_blocks_ = ceil_div(tiles_.count, min(max(fitting, least), kMaxBlockTiles));
  }

  int num_rows() const { return product_.rows; }
  int num_tasks() const { return num_blocks_ * panels_.count; }

  void convert(int row) const {
    const int tile = row / tiles_.rows_each, place = row % tiles_.rows_each;
    Line* const lines = tiles_.lines(tile) + place;
    // Other cores have read these, and each write would otherwise wait for them to let go.
    for (int i = 0; i < tiles_.lines_each; i += D::kTileRows) __builtin_prefetch(lines + i, 1);
    const size_t source = product_.x_rows ? product_.x_rows[row] : row;
    const NormedRow x(product_.x + source * product_.x_stride, product_.matrix.inputs,
                      product_.norm);
    thread_local std::vector<Line> space;
    Floats* normed = make_room(space, panels_.inputs / kLanes);
    x.write(normed, panels_.inputs);
    convert_row(normed, panels_.inputs, lines, tiles_.scales(tile) + place);
  }

  void multiply(int task) const {
    const int block = task / panels_.count, panel = task % panels_.count;
    const int first = block * tiles_.count / num_blocks_,
              end = (block + 1) * tiles_.count / num_blocks_;
    const auto* w = panels_.weights(panel);
    // Several tiles each fetch a share of the next panel, so that memory is busy all the time.
    const int stride = ceil_div(kLineBytes, end - first);
    const auto* ahead = reinterpret_cast<const std::byte*>(w);
    ahead += end - first == 1 ? kStreamAheadBytes / panels_.kStreams : panels_.bytes_each();
    const Finish finish(panels_, panel, product_);
    for (int tile = first; tile < end; ++tile) {
      const int rows = min(tiles_.rows_each, product_.rows - tile * tiles_.rows_each);
      for (int row = 0; row < rows; ++row) finish.prefetch(tile * tiles_.rows_each + row);
      Floats sums[D::kTileRows][2];
      if constexpr (D::kScales == Scales::by_group) {
        multiply_blocks<D>(rows, sums, tiles_.lines(tile), tiles_.scales(tile), w,
                           panels_.scales(panel), panels_.inputs, panels_.group, {ahead, stride});
      } else if constexpr (D::kScales == Scales::by_byte) {
        multiply_fp4(rows, sums, tiles_.lines(tile), tiles_.scales(tile), w, panels_.scales(panel),
                     panels_.inputs, panels_.group, {ahead, stride});
      } else if constexpr (D::kScales == Scales::coded) {
        multiply_coded<D>(product_.matrix.format, rows, +sums, tiles_.lines(tile),
                          tiles_.scales(tile), panels_.strips(panel), product_.matrix.inputs,
                          Prefetch{ahead, stride});
      } else {
        multiply_tile(D{}, rows, +sums, tiles_.lines(tile), tiles_.scales(tile), w, panels_.inputs,
                      Prefetch{ahead, stride});
      }
      finish.write_tile(tile * tiles_.rows_each, rows, sums);
      ahead += panels_.bytes_each() / kLineBytes * stride;
    }
  }

 private:
  const Product& product_;
  Panels<D> panels_;
  Tiles<D> tiles_;
  int num_blocks_;
};

// Calls `task(owner, i)` for each `i` below `count_of(owner)`, as one job for all the owners.
template <class Owner>
void run_all(Pool& pool, const std::vector<Owner>& owners, auto count_of, auto task) {
  if (owners.size() == 1) return pool.run(count_of(owners[0]), [&](int i) { task(owners[0], i); });
  std::vector<int> firsts{0};
  for (const Owner& owner : owners) firsts.push_back(firsts.back() + count_of(owner));
  pool.run(firsts.back(), [&](int i) {
    const int owner = std::upper_bound(firsts.begin(), firsts.end(), i) - firsts.begin() - 1;
    task(owners[owner], i - firsts[owner]);
  });
}

void linear(Pool& pool, const Product* products, int count) {
  with_dot(products->matrix.format, [&]<class D>(D) {
    const std::vector<Linear<D>> all(products, products + count);
    run_all(
        pool, all, [](auto& one) { return one.num_rows(); },
        [](auto& one, int row) { one.convert(row); });
    run_all(
        pool, all, [](auto& one) { return one.num_tasks(); },
        [](auto& one, int i) { one.multiply(i); });
  });
}

}  // namespace
}  // namespace sapwood
