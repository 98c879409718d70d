// A block of keys and values as 16-bit integers. Rounding it is repaid by many rows.
#pragma once

#include "rows.h"
#include "word_strip.h"

namespace sapwood {
namespace {

class WordBlock {
 public:
  // A mix is at most its largest value times the weights' total, to which rounding adds 128.
  static constexpr float kMaxValue = 6000, kMaxWeight = 26700, kMaxTotalWeight = 357000;

  // A thread has room for one at a time.
  template <class T>
  WordBlock(const BlockPages<T>& pages, int num_keys) : size_(pages.head.key_size) {
    const size_t for_keys = kBlockKeys / kLanes * WordStrip::vectors_for(size_);
    const size_t for_values = size_ / kLanes * WordStrip::vectors_for(kBlockKeys);
    thread_local std::vector<Line> space;
    keys_ = make_room(space, for_keys + for_values), values_ = keys_ + for_keys;
    take_keys(pages, num_keys);
    take_values(pages, num_keys);
  }

  // These hold the key, or the column of values, in lane `index % kLanes`.
  WordStrip keys_at(unsigned index) const {
    return {keys_ + index / kLanes * WordStrip::vectors_for(size_), size_};
  }
  WordStrip values_at(unsigned index) const {
    return {values_ + index / kLanes * WordStrip::vectors_for(kBlockKeys), kBlockKeys};
  }

 private:
  // A key that nobody has written spoils only its own scores, which are masked.
  template <class T>
  [[gnu::noinline]] void take_keys(const BlockPages<T>& block, int num_keys) const {
    for (int key = 0; key < num_keys; key += kPanelWidth) {
      const T* panel = block.keys(key) + key % kPageSize * size_;
      for_each_sum<1>([&](int, int half) {
        keys_at(key + half * kLanes).round_by_length(size_, [=](size_t i) {
          return FloatDot<T>::load(panel + i * kPanelWidth, half);
        });
      });
    }
  }

  // The last key stands in for those that would fill its turn, whose weights are 0.
  template <class T>
  [[gnu::noinline]] void take_values(const BlockPages<T>& block, int num_keys) const {
    const int padded = round_up(num_keys, WordStrip::kTurnInputs);
    const T* rows[kBlockKeys];
    for (int first = 0; first < num_keys; first += kPageSize) {
      const T* page = block.values(first);
      for (int i = 0; i < kPageSize; ++i) rows[first + i] = page + i * size_;
    }
    for (int key = num_keys; key < padded; ++key) rows[key] = rows[num_keys - 1];
    const size_t size = size_;
    Words peaks[kMaxHeadSize / kPanelWidth];  // sizes rank as integers do, with NaN above all
    std::memset(peaks, 0, size * sizeof(T));
    for (int key = 0; key < padded; key += WordStrip::kTurnInputs) {
      for (size_t column = 0; column < size; column += kPanelWidth) {
        const auto size_of = [&](int i) { return load<Words>(rows[key + i] + column) & 0x7FFF; };
        Words& peak = peaks[column / kPanelWidth];
        peak = max(peak, max(max(size_of(0), size_of(1)), max(size_of(2), size_of(3))));
      }
    }
    for (size_t column = 0; column < size; column += kPanelWidth) {
      T own[kPanelWidth];
      store(own, peaks[column / kPanelWidth]);
      for_each_sum<1>([&](int, int half) {
        const Floats scales = FloatDot<T>::load(own, half) * (1 / kMaxValue);
        values_at(column + half * kLanes).round(padded, scales, [&rows, column, half](size_t key) {
          return FloatDot<T>::load(rows[key] + column, half);
        });
      });
    }
  }

  const unsigned size_;
  Floats *keys_, *values_;
};

// Asks for a block's pages little by little, while the one before is multiplied.
class BlockFetcher {
 public:
  template <class T>
  BlockFetcher(const BlockPages<T>& block, int num_calls)
      : page_bytes_(kPageSize * block.head.key_size * sizeof(T)),
        num_pages_(min(kBlockPages, block.table.count)),
        lines_each_(ceil_div(num_pages_ * page_bytes_ / kLineBytes, num_calls)) {
    for (int i = 0; i < num_pages_; ++i) {
      pages_[i][0] = block.keys(i * kPageSize), pages_[i][1] = block.values(i * kPageSize);
    }
  }

  INLINE void next() {
    for (int i = 0; i < lines_each_ && page_ < num_pages_; ++i) {
      for (const void* page : pages_[page_]) {
        __builtin_prefetch(static_cast<const std::byte*>(page) + at_, 0, 2);
      }
      if ((at_ += kLineBytes) == page_bytes_) at_ = 0, ++page_;
    }
  }

 private:
  const int page_bytes_, num_pages_, lines_each_;
  int page_ = 0, at_ = 0;
  const void* pages_[kBlockPages][2];
};

}  // namespace
}  // namespace sapwood
