// A block of keys and values as 16-bit integers, which x86 multiplies faster than floats.
//
// As in `WordDot`, whatever is summed over is scaled by its length: each key, each query, each
// column of the block's values, and each row's weights. Rounding the block is repaid by many rows.
#pragma once

#include "denormals.h"
#include "groups.h"
#include "rows.h"

namespace sapwood {
namespace {

class WordBlock {
 public:
  // Keys that are multiplied as bfloat16 are as fast already, and float32 asks not to be rounded.
  template <class T>
  static constexpr bool kReads = SAPWOOD_VECTOR_BITS > 128 &&
                                 sizeof(T) == 2 && DotFor<T>::kDepth == 1;

  static bool suits(const Cache& cache, int num_rows) {
    return num_rows >= kMinRows && !cache.latent && cache.head_size % kLineInputs<D> == 0;
  }

  // A thread has room for one at a time.
  template <class T>
  [[gnu::noinline]] WordBlock(const HeadPages<T>& pages, PageList table, int num_keys)
      : size_(pages.key_size) {
    thread_local std::vector<Line> space;
    space.resize(max<size_t>(space.size(), 2 * kBlockKeys * size_ / kLineInputs<D>));
    keys_ = reinterpret_cast<int16_t*>(space.data()), values_ = keys_ + kBlockKeys * size_;
    take_keys(pages, table, num_keys);
    take_values(pages, table, num_keys);
  }

  // `scores` is a tile of floats.
  template <int Rows>
  [[gnu::noinline]] void score(const Row* rows, int num_keys, Line* scores) const {
    Line queries[kMaxHeadSize / kLineInputs<D> * D::kTileRows];
    float scales[Rows];
    round_rows(size_, [&](int row, size_t i) { return rows[row].query + i; }, queries, scales);
    for (int key = 0; key < num_keys; key += kPanelWidth) {
      Ints sums[Rows][2] = {};
      add_panel(sums, queries, size_ / 2, keys_ + key * size_);
      for_each_sum<Rows>([&](int row, int half) {
        store(input_at<FloatDot<float>>(scores + row, key + half * kLanes),
              floats_of(sums[row][half]) * key_scales_[key / kLanes + half] * scales[row]);
      });
    }
  }

  // Each row's mix shrinks, and gains the values by the weights that its scores have become.
  template <int Rows>
  [[gnu::noinline]] void mix(const Row* rows, int num_keys, Line* scores,
                             const float* shrink) const {
    const DenormalsAsZero guard;  // the squares of small weights
    Line weights[kBlockKeys / kLineInputs<D> * D::kTileRows];
    float scales[Rows];
    round_rows(
        num_keys, [&](int row, size_t key) { return input_at<FloatDot<float>>(scores + row, key); },
        weights, scales);
    for (int column = 0; column < size_; column += kPanelWidth) {
      Ints sums[Rows][2] = {};
      add_panel(sums, weights, ceil_div(num_keys, 2), values_ + column * kBlockKeys);
      for_each_sum<Rows>([&](int row, int half) {
        float* mixed = rows[row].part.mix + column + half * kLanes;
        const Floats gain = floats_of(sums[row][half]) * value_scales_[column / kLanes + half];
        store(mixed, load_floats(mixed) * shrink[row] + gain * scales[row]);
      });
    }
  }

 private:
  using D = WordDot;
  static constexpr int kMinRows = 32;

  template <int Rows>
  INLINE static void add_panel(Ints (&sums)[Rows][2], const Line* x, int steps, const int16_t* w) {
    Prefetch none{w, 0};
    multiply<D>(sums, x, steps, w, D::kStepWeights, none);
  }

  // Into a tile, 16 numbers at a time. The rows go together, so that few steps wait for one
  // another.
  template <int Rows>
  INLINE static void round_rows(size_t count, auto address_of, Line* tile, float (&scales)[Rows]) {
    Floats squares[Rows] = {}, totals{};
    for (size_t first = 0; first < count; first += kQuadInputs) {
#pragma GCC unroll 32
      for (int i = 0; i < Rows * kQuadVectors; ++i) {
        const Floats x = load_floats(address_of(i % Rows, first) + i / Rows * kLanes);
        squares[i % Rows] += x * x;
      }
    }
    for (int row = 0; row < Rows; ++row) totals[row] = sum_of(squares[row]);
    const Floats all = scales_of(totals);
    for (int row = 0; row < Rows; ++row) scales[row] = all[row];
    for (int row = 0; row < Rows; ++row) {
      for (size_t first = 0; first < count; first += kQuadInputs) {
        Floats quad[kQuadVectors];
        for (int i = 0; i < kQuadVectors; ++i)
          quad[i] = load_floats(address_of(row, first) + i * kLanes);
        round_inputs(quad, scales[row], input_at<D>(tile + row, first));
      }
    }
  }

  // Of each lane. One that is not finite makes NaN of its sums.
  INLINE static Floats scales_of(Floats squares) {
    Floats lengths;
    for (int i = 0; i < kLanes; ++i) lengths[i] = std::sqrt(squares[i]);
    return max(splat(D::kLeastLength), lengths) * (1 / D::kInputLength);
  }

  INLINE static Bits pair_of(Floats first, Floats second, Floats factors) {
    return (Bits(first * factors + kRounder) & 0xFFFF) | Bits(second * factors + kRounder) << 16;
  }

  // A key that nobody has written spoils only its own scores, which are masked.
  template <class T>
  void take_keys(const HeadPages<T>& pages, PageList table, int num_keys) {
    for (int key = 0; key < num_keys; key += kPanelWidth) {
      const int offset = key % kPageSize * size_;
      const T* panel = pages.keys(table[key / kPageSize]) + offset;
      const auto at = [&](int i, int half) {
        return FloatDot<T>::load(panel + i * kPanelWidth, half);
      };
      // Two streams arrive faster than one.
      Prefetch next{pages.values(table[key / kPageSize]) + offset, kPanelWidth * sizeof(T)};
      Floats squares[2][2] = {}, factors[2];
      for (int first = 0; first < size_; first += 2) {
        next.next(), next.next();
        for_each_sum<2>([&](int i, int half) {
          squares[i][half] += at(first + i, half) * at(first + i, half);
        });
      }
      for (int half = 0; half < 2; ++half) {
        factors[half] =
            1 / (key_scales_[key / kLanes + half] = scales_of(squares[0][half] + squares[1][half]));
      }
      int16_t* to = keys_ + key * size_;
      for (int i = 0, size = size_; i < size; i += 2, to += D::kStepWeights) {
        for_each_sum<1>([&](int, int half) {
          store(to + D::place(0, half * kLanes),
                pair_of(at(i, half), at(i + 1, half), factors[half]));
        });
      }
    }
  }

  // They become [panels of columns][kBlockKeys][kPanelWidth], with a key for each input.
  template <class T>
  void take_values(const HeadPages<T>& pages, PageList table, int num_keys) {
    // A last key without a partner is taken twice, and its second weight is 0.
    const auto for_each_pair = [&, size = size_](auto visit) __attribute__((always_inline)) {
      for (int first = 0; first < num_keys; first += kPageSize) {
        const T* row = pages.values(table[first / kPageSize]);
        for (int key = first; key < min(num_keys, first + kPageSize); key += 2, row += 2 * size) {
          visit(key, row, key + 1 < num_keys ? row + size : row);
        }
      }
    };
    // So many columns go together, whose sums and factors then stay in registers.
    constexpr int kColumns = kLineInputs<D>, kVectors = kColumns / kLanes;
    for (int column = 0; column < size_; column += kColumns) {
      const auto at = [&](const T* row, int i) {
        return FloatDot<T>::load(row + column + i / 2 * kPanelWidth, i % 2);
      };
      Floats squares[2][kVectors] = {}, factors[kVectors];
      for_each_pair([&](int, const T* first, const T* second) {
        for_each_sum<kVectors>([&](int i, int late) {
          const Floats value = at(late ? second : first, i);
          squares[late][i] += value * value;
        });
      });
      for (int i = 0; i < kVectors; ++i) {
        factors[i] =
            1 / (value_scales_[column / kLanes + i] = scales_of(squares[0][i] + squares[1][i]));
      }
      int16_t* to = values_ + column * kBlockKeys;
      for_each_pair([&](int key, const T* first, const T* second) {
        for_each_sum<kVectors / 2>([&](int panel, int half) {
          const int i = 2 * panel + half;
          store(to + (panel * kBlockKeys + key) * kPanelWidth + D::place(0, half * kLanes),
                pair_of(at(first, i), at(second, i), factors[i]));
        });
      });
    }
  }

  const int size_;
  int16_t *keys_, *values_;
  Floats key_scales_[kBlockKeys / kLanes], value_scales_[kMaxHeadSize / kLanes];
};

}  // namespace
}  // namespace sapwood
