// An encoder's attention, in which a prompt's keys and values are rows of the step's own qkv.
//
// A task is one head and some of one prompt's queries. It lays a block of keys and values out as
// panels, takes every tile of queries past them with a running softmax, and goes on to the next.
#pragma once

#include <limits>

#include "rope.h"
#include "tile.h"

namespace sapwood {
namespace {

class PackedTask {
 public:
  PackedTask(const PackedAttention& step, const Piece& piece, int head)
      : step_(step),
        piece_(piece),
        head_(head),
        size_(step.head_size),
        width_(ceil_div(size_, kRun) * kRun),
        num_rows_(min(kPieceQueries, piece.length - piece.first_query)) {
    thread_local std::vector<Line> space;
    const int lines_each = width_ / kLineSteps, rows = ceil_div(num_rows_, kRows) * kRows;
    space.resize(max<size_t>(space.size(), 2 * (rows + kKeys) * lines_each));
    queries_ = space.data();
    mixes_ = reinterpret_cast<float*>(queries_ + rows * lines_each);
    keys_ = mixes_ + rows * width_, values_ = keys_ + kKeys * width_;
    std::memset(queries_, 0, 2 * rows * width_ * sizeof(float));
  }

  void run() {
    for (int row = 0; row < num_rows_; ++row) take_query(row);
    const int begin = max(0, piece_.first_query - step_.reach) / kRun * kRun;
    const int end = min(piece_.length, piece_.first_query + num_rows_ + step_.reach);
    for (int block = begin; block < end; block += kKeys) {
      const int block_end = min(end, block + kKeys);
      take_keys(block, block_end - block);
      for (int row = 0; row < num_rows_; row += kRows) attend(row, block, block_end);
    }
    for (int row = 0; row < num_rows_; ++row) {
      const size_t token = piece_.first_token + piece_.first_query + row;
      float* out = step_.out + (token * step_.num_query_heads + head_) * size_;
      const float share = 1 / totals_[row];
      for (int i = 0; i < size_; i += kLanes) {
        store_floats(out + i, load_floats(mixes_ + row * width_ + i) * share, size_ - i);
      }
    }
  }

 private:
  using D = FloatDot<float>;
  static constexpr int kRows = D::kTileRows, kKeys = 256, kRowsAhead = 8;
  static constexpr int kRun = max(kPanelWidth, kLineSteps);  // whole panels, and whole lines

  // Of the queries' heads, then the keys', then the values'.
  const float* head_at(int position, int head) const {
    const size_t token = piece_.first_token + position;
    return step_.qkv + (token * (step_.num_query_heads + 2 * step_.num_kv_heads) + head) * size_;
  }

  // Tokens lie too far apart for the processor to guess the next.
  INLINE void prefetch(int position, int head) const {
    const float* x = head_at(min(position + kRowsAhead, piece_.length - 1), head);
    for (int i = 0; i < size_; i += kLineSteps) __builtin_prefetch(x + i);
  }

  // Normed and turned into `spare`, if it must be.
  const float* turned(int position, int head, const Norm& norm, float* spare) const {
    const float* x = head_at(position, head);
    if (!step_.rotary_size && !norm.weight.data) return x;
    const size_t token = piece_.first_token + position;
    rotate(NormedRow(x, size_, norm), size_, step_.rotation + token * step_.rotary_size,
           step_.rotary_size, spare);
    return spare;
  }

  Line* tile_of(int row) const { return queries_ + row / kRows * kRows * (width_ / kLineSteps); }

  // Scaled so that weights are powers of 2.
  void take_query(int row) {
    float spare[kMaxHeadSize];
    prefetch(piece_.first_query + row, head_);
    const float* query = turned(piece_.first_query + row, head_, step_.query_norm, spare);
    for (int i = 0; i < size_; i += kLanes) {
      store(input_at<D>(tile_of(row) + row % kRows, i),
            load_floats(query + i, size_ - i) * (step_.scale * kLog2E));
    }
    // Finite, so that a row which has seen no key yet computes 0 rather than NaN.
    peaks_[row] = std::numeric_limits<float>::lowest(), totals_[row] = 0;
  }

  // Keys become [panels][size][kPanelWidth], and values [width / kPanelWidth][kKeys][kPanelWidth].
  [[gnu::noinline]] void take_keys(int first, int count) {
    const int head = step_.num_query_heads + head_ / (step_.num_query_heads / step_.num_kv_heads);
    float spare[kMaxHeadSize];
    for (int key = 0; key < count; ++key) {
      prefetch(first + key, head), prefetch(first + key, head + step_.num_kv_heads);
      const float* from = turned(first + key, head, step_.key_norm, spare);
      float* to = keys_ + key / kPanelWidth * kPanelWidth * size_ + key % kPanelWidth;
      for (int i = 0; i < size_; ++i) to[i * kPanelWidth] = from[i];
      const float* value = head_at(first + key, head + step_.num_kv_heads);
      for (int i = 0; i < width_; i += kLanes) {
        store(values_ + (i / kPanelWidth * kKeys + key) * kPanelWidth + i % kPanelWidth,
              load_floats(value + i, size_ - i));
      }
    }
  }

  // One tile of queries, against what it sees of the block.
  void attend(int first_row, int block, int block_end) {
    const int query = piece_.first_query + first_row, rows = min(kRows, num_rows_ - first_row);
    const int begin = max(block, max(0, query - step_.reach) / kRun * kRun);
    const int count = min(block_end, query + rows + step_.reach) - begin;
    if (count <= 0) return;
    score(tile_of(first_row), keys_ + (begin - block) * size_, count);
    for (int row = 0; row < rows; ++row) {
      const int own = query + row - begin, end = min(count, own + 1 + step_.reach);
      if (step_.biases) add_biases(row, -own, count);
      hide(row, 0, min(count, own - step_.reach));
      hide(row, max(0, end), ceil_div(count, kLineSteps) * kLineSteps);
    }
    weigh(first_row, rows, count);
    mix(mixes_ + first_row * width_, values_ + (begin - block) * kPanelWidth, count);
  }

  float* score_at(int row, int key) { return input_at<D>(scores_ + row, key); }

  [[gnu::noinline]] void score(const Line* queries, const float* keys, int count) {
    for (int key = 0; key < count; key += kPanelWidth) {
      Prefetch none{keys, 0};
      Floats sums[kRows][2] = {};
      multiply<D>(sums, queries, size_, keys + key * size_, kPanelWidth, none);
      for_each_sum<kRows>(
          [&](int row, int half) { store(score_at(row, key + half * kLanes), sums[row][half]); });
    }
  }

  // Calls `visit` with each vector of a row's scores, which it may change, and its first key.
  INLINE void for_each_score(int row, int count, auto visit) {
    Line* line = scores_ + row;
    for (int key = 0; key < count; key += kLineSteps, line += kRows) {
      for (int i = 0; i < kLineSteps; i += kLanes) {
        Floats scores = load<Floats>(line->bytes + 4 * i);
        visit(scores, key + i);
        store(line->bytes + 4 * i, scores);
      }
    }
  }

  void add_biases(int row, int first_distance, int count) {
    const float* biases =
        step_.biases + head_ * step_.num_distances + step_.num_distances / 2 + first_distance;
    for_each_score(row, count, [&](Floats& scores, int key) {
      scores += load_floats(biases + key, count - key) * kLog2E;
    });
  }

  void hide(int row, int begin, int end) {
    for (int key = begin; key < end; ++key) *score_at(row, key) = -INFINITY;
  }

  // Turns scores into weights, and notes how much each row's earlier weights must shrink.
  [[gnu::noinline]] void weigh(int first_row, int rows, int count) {
    float peaks[kRows];
    for (int row = 0; row < rows; ++row) {
      Floats largest = splat(peaks_[first_row + row]);
      for_each_score(row, count, [&](Floats scores, int) { largest = max(largest, scores); });
      peaks[row] = max_of(largest);
    }
    for (int row = 0; row < rows; ++row) {
      const float peak = peaks[row];
      Floats totals{};
      for_each_score(row, count,
                     [&](Floats& scores, int) { totals += scores = exp2(scores - peak); });
      shrink_[row] = exp2(splat(peaks_[first_row + row] - peak))[0];
      peaks_[first_row + row] = peak;
      totals_[first_row + row] = totals_[first_row + row] * shrink_[row] + sum_of(totals);
    }
  }

  [[gnu::noinline]] void mix(float* mixes, const float* values, int count) {
    for (int column = 0; column < size_; column += kPanelWidth) {
      const auto at = [&](int row, int half) {
        return mixes + row * width_ + column + half * kLanes;
      };
      Prefetch none{values, 0};
      Floats sums[kRows][2];
      for_each_sum<kRows>(
          [&](int row, int half) { sums[row][half] = load<Floats>(at(row, half)) * shrink_[row]; });
      multiply<D>(sums, scores_, count, values + column * kKeys, kPanelWidth, none);
      for_each_sum<kRows>([&](int row, int half) { store(at(row, half), sums[row][half]); });
    }
  }

  const PackedAttention& step_;
  const Piece& piece_;
  const int head_, size_, width_, num_rows_;
  Line* queries_;  // tiles, whose spare rows are zeros
  float *mixes_, *keys_, *values_;
  Line scores_[kKeys / kLineSteps * kRows];
  float peaks_[kPieceQueries], totals_[kPieceQueries], shrink_[kRows] = {};
};

// Head by head, so that each thread starts with an equal share of the long prompts.
void attend_packed(Pool& pool, const PackedAttention& step) {
  pool.run(step.num_query_heads * step.num_pieces, [&](int task) {
    PackedTask(step, step.pieces[task % step.num_pieces], task / step.num_pieces).run();
  });
}

}  // namespace
}  // namespace sapwood
