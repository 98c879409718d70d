// Attention for a span that many rows read, in 16-bit integers.
//
// Each row has a lane, so a softmax never looks across lanes, and keys and values are broadcast.
// Queries are rounded once, and each block of keys and values once for all rows.
#pragma once

#include "denormals.h"
#include "word_block.h"

namespace sapwood {
namespace {

class WordSpan {
 public:
  // Keys that are multiplied as bfloat16 are as fast already, and float32 asks not to be rounded.
  template <class T>
  static constexpr bool kReads = SAPWOOD_VECTOR_BITS > 128 &&
                                 sizeof(T) == 2 && DotFor<T>::kDepth == 1;

  static bool suits(const Cache& cache, const Attention& step, int num_rows) {
    return step.in_words && num_rows >= kMinRows && !cache.latent && cache.head_size % 32 == 0;
  }

  // A thread has room for one at a time.
  WordSpan(const Cache& cache, const Attention& step, int num_rows, auto row_at)
      : step_(step), size_(cache.head_size), num_bands_(ceil_div(num_rows, kLanes)) {
    const size_t for_queries = WordStrip::vectors_for(size_);
    thread_local std::vector<Line> space;
    thread_local std::vector<Band> bands;
    Floats* free = make_room(space, num_bands_ * (for_queries + size_));
    bands.resize(max<size_t>(bands.size(), num_bands_));
    bands_ = bands.data();
    for (int i = 0; i < num_bands_; ++i, free += for_queries + size_) {
      Band& band = bands_[i];
      band.queries = free, band.mix = free + for_queries;
      for (int lane = 0; lane < kLanes; ++lane) {  // those left over repeat the last row
        const Row& row = band.rows[lane] = row_at(min(i * kLanes + lane, num_rows - 1));
        band.begins[lane] = row.begin, band.ends[lane] = row.end;
      }
    }
    for (int i = 0; i < num_bands_; ++i) {
      take_queries(bands_[i], bands_[min(i + 1, num_bands_ - 1)]);
    }
  }

  // `own` starts at position `begin`. `next` is what the thread will probably read next.
  template <class T>
  void attend(const BlockPages<T>& own, const BlockPages<T>& next, int begin, int end) {
    const DenormalsAsZero guard;  // small weights
    const WordBlock block(own, end - begin);
    BlockFetcher fetcher(next, ceil_div(num_bands_, 2) * (kBlockKeys + size_) / kTogether);
    for (int i = 0; i < num_bands_; i += 2) {
      with_rows<2>(num_bands_ - i, [&]<int Halves>() {
        attend_bands<Halves>(bands_ + i, block, begin, end, fetcher);
      });
    }
  }

  // Leaves each row's part.
  [[gnu::noinline]] void finish() const {
    for (const Band* band = bands_; band < bands_ + num_bands_; ++band) {
      for (size_t column = 0; column < size_; column += kLanes) {
        transpose([&](int i) { return band->mix[column + i]; },
                  [&](int lane, Floats mix) { store(band->rows[lane].part.mix + column, mix); });
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        const Part& part = band->rows[lane].part;
        *part.peak = band->peaks[lane], *part.total = band->totals[lane];
      }
    }
  }

 private:
  static constexpr int kMinRows = 32, kTogether = WordStrip::kLanesTogether;

  // A vector's worth of rows, and their parts so far.
  struct Band {
    Ints begins, ends;
    Floats peaks, totals;
    Floats *queries, *mix;
    Row rows[kLanes];
  };

  [[gnu::noinline]] void take_queries(Band& band, const Band& next) const {
    Floats* const room = band.mix;  // which is not in use yet
    for (size_t first = 0; first < size_; first += kLanes) {
      transpose(
          [&](int lane) {
            __builtin_prefetch(next.rows[lane].query + first);
            return load_floats(band.rows[lane].query + first);
          },
          [&](int i, Floats numbers) { room[first + i] = numbers; });
    }
    WordStrip(band.queries, size_).round_by_length(size_, [=](size_t i) { return room[i]; });
    std::memset(band.mix, 0, size_ * sizeof(Floats));
    band.peaks = splat(kNoPeak), band.totals = Floats{};
  }

  // One band or two, against the block that runs from `begin` to `end`.
  template <int Halves>
  [[gnu::noinline]] void attend_bands(Band* bands, const WordBlock& block, int begin, int end,
                                      BlockFetcher& fetcher) const {
    Band &first = bands[0], &last = bands[Halves - 1];
    const int seen = max_of(max(first.ends, last.ends)) - begin;
    if (seen <= 0 || min_of(min(first.begins, last.begins)) >= end) return;
    const int num_keys = min(end - begin, round_up(seen, WordStrip::kLegInputs));
    const size_t size = size_, padded = round_up(num_keys, WordStrip::kTurnInputs);
    Floats scores[Halves][kBlockKeys], space[2][WordStrip::vectors_for(kBlockKeys)];

    const WordStrip queries[] = {{first.queries, size_}, {last.queries, size_}};
    for (size_t key = 0; key < padded; key += kTogether) {
      fetcher.next();
      block.keys_at(key).multiply<Halves>(
          key % kLanes, queries, size,
          [&](int i, int half, Floats sums) { scores[half][key + i] = sums; });
    }

    const WordStrip weights[] = {{space[0], kBlockKeys}, {space[1], kBlockKeys}};
    Floats shrink[Halves], scales[Halves];
    for (int half = 0; half < Halves; ++half) {
      shrink[half] = weigh(bands[half], scores[half], begin, num_keys, weights[half]);
      scales[half] = weights[half].scales();
    }

    Floats* const mixes[] = {first.mix, last.mix};
    for (size_t column = 0; column < size; column += kTogether) {
      fetcher.next();
      block.values_at(column).multiply<Halves>(column % kLanes, weights, padded,
                                               [&](int i, int half, Floats sums) {
                                                 Floats& mix = mixes[half][column + i];
                                                 mix = mix * shrink[half] + sums * scales[half];
                                               });
    }
  }

  // Turns scores into weights, and returns how much the earlier ones must shrink.
  [[gnu::noinline]] Floats weigh(Band& band, Floats* scores, int begin, int num_keys,
                                 WordStrip weights) const {
    const int padded = round_up(num_keys, WordStrip::kTurnInputs);
    Floats scales = WordStrip(band.queries, size_).scales() * step_.scale;
    if (const float limit = step_.soft_cap) {
      for (int key = 0; key < padded; ++key) scores[key] = capped(scores[key] * scales, limit);
      scales = splat(1);
    }
    scales *= kLog2E;

    const Ints begins = band.begins - begin, ends = min(band.ends - begin, Ints{} + num_keys);
    const auto mask = [&](int from, int to) {
      for (int key = max(from, 0); key < min(to, padded); ++key) {
        const Ints is_seen = (begins <= key) & (ends > key);
        scores[key] = is_seen ? scores[key] : splat(-INFINITY);
      }
    };
    mask(0, max_of(begins)), mask(min_of(ends), padded);

    Floats largest[] = {splat(-INFINITY), splat(-INFINITY)};
    for (int key = 0; key < padded; key += 2) {
      for (int i = 0; i < 2; ++i) largest[i] = max(largest[i], scores[key + i]);
    }
    const Floats peaks = max(band.peaks, max(largest[0], largest[1]) * scales);
    Floats totals{}, heaviest{};
    for (int key = 0; key < padded; ++key) {
      const Floats weight = scores[key] = exp2<true>(scores[key] * scales - peaks);
      totals += weight, heaviest = max(heaviest, weight);
    }
    const Floats needs =
        max(heaviest * (1 / WordBlock::kMaxWeight), totals * (1 / WordBlock::kMaxTotalWeight));
    weights.round(padded, needs, [=](size_t key) { return scores[key]; });
    const Floats shrink = exp2(band.peaks - peaks);
    band.peaks = peaks, band.totals = band.totals * shrink + totals;
    return shrink;
  }

  const Attention& step_;
  const unsigned size_;
  const int num_bands_;
  Band* bands_;
};

}  // namespace
}  // namespace sapwood
