// Attention over spans of pages, with a running softmax.
//
// A task is one span and one KV head. Its rows are the span's readers times the query heads of
// that KV head. Keys come a block at a time, and every tile of rows uses a block while it is in
// cache, so a prefix that many sequences share is read from memory once. Each row leaves a part,
// and a second pass merges each token's parts.
#pragma once

#include "word_span.h"

namespace sapwood {
namespace {

constexpr int kMergeTaskTokens = 4;

// A tile of rows against a block of keys.
template <class T>
class Block {
 public:
  using KeyDot = HeadPages<T>::KeyDot;
  using ValueDot = HeadPages<T>::ValueDot;
  static constexpr int kTileRows = ValueDot::kTileRows;

  // `own` starts at position `begin`. `next` is what the thread will probably read next.
  Block(const BlockPages<T>& own, const BlockPages<T>& next, int begin, int end)
      : pages_(own.head), own_(own), next_(next), begin_(begin), num_keys_(end - begin) {}

  void attend(const Row* rows, int num_rows, const Attention& step) {
    for (int row = 0; row < num_rows; ++row) {
      for (int i = 0; i < pages_.key_size; i += kLanes) {
        const Floats query = load_floats(rows[row].query + pages_.latent + i, pages_.key_size - i);
        KeyDot::store_inputs(input_at<KeyDot>(queries_ + row, i), query);
      }
    }
    with_rows<kTileRows>(num_rows, [&]<int Rows>() { score<Rows>(); });
    if (pages_.latent)
      with_rows<kTileRows>(num_rows, [&]<int Rows>() { score_latents<Rows>(rows); });
    weigh(rows, num_rows, step);
    with_rows<kTileRows>(num_rows, [&]<int Rows>() {
      if constexpr (KeyDot::kDepth == 2) {
        if (step.rounds_weights) return mix<Rows, true>(rows);
      }
      mix<Rows, false>(rows);
    });
    for (int row = 0; row < num_rows; ++row) mix_leftover_columns(rows[row], row);
  }

 private:
  float* score_at(int row, int key) { return input_at<ValueDot>(scores_ + row, key); }

  template <int Rows>
  [[gnu::noinline]] void score() {
    const int size = pages_.key_size;
    for (int key = 0; key < num_keys_; key += kPanelWidth) {
      const int offset = key % kPageSize * size;
      Prefetch prefetch{own_.values(key) + key % kPageSize * pages_.value_size};
      Floats sums[Rows][2] = {};
      multiply<KeyDot>(sums, queries_, size / KeyDot::kDepth, own_.keys(key) + offset,
                       KeyDot::kStepWeights, prefetch);
      for_each_sum<Rows>(
          [&](int row, int half) { store(score_at(row, key + half * kLanes), sums[row][half]); });
    }
  }

  // Latents lie as values do, a row for each token, so their share of a score is summed across
  // lanes. Two tokens go together. The second may be unwritten, and is then masked.
  template <int Rows>
  [[gnu::noinline]] void score_latents(const Row* rows) {
    const int size = pages_.latent;
    for (int key = 0; key < num_keys_; key += 2) {
      const int offset = key % kPageSize * size;
      const T* latents = own_.values(key) + offset;
      Prefetch prefetch{own_.values(key + kPageSize) + offset, kLanes * sizeof(T) * 2};
      Floats sums[Rows][2] = {};
      for (int column = 0; column < pages_.whole_columns; column += kPanelWidth) {
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          prefetch.next();
          const Floats both[] = {ValueDot::load(latents + column, half),
                                 ValueDot::load(latents + size + column, half)};
          for_each_sum<Rows>([&](int row, int i) {
            sums[row][i] += load_floats(rows[row].query + column + half * kLanes) * both[i];
          });
        }
      }
      for_each_sum<Rows>([&](int row, int i) { *score_at(row, key + i) += sum_of(sums[row][i]); });
      for (int i = 0; i < 2 * Rows; ++i) {
        score_leftover_columns(rows[i / 2], i / 2, key + i % 2, latents + i % 2 * size);
      }
    }
  }

  INLINE void score_leftover_columns(const Row& row, int index, int key, const T* latent) {
    for (int column = pages_.whole_columns; column < pages_.latent; column += kLanes) {
      const int count = pages_.latent - column;
      *score_at(index, key) +=
          sum_of(load_floats(row.query + column, count) * load_floats(latent + column, count));
    }
  }

  void cap(int num_rows, float limit) {
    for (int row = 0; row < num_rows; ++row) {
      for_each_score(row, [&](Floats& scores, int) { scores = capped(scores, limit); });
    }
  }

  // Calls `visit` with each vector of a row's scores, which it may change.
  INLINE void for_each_score(int row, auto visit) {
    Line* line = scores_ + row;
    for (int left = num_keys_; left > 0; left -= kLineSteps, line += kTileRows) {
      for (int i = 0; i < kLineSteps / kLanes; ++i) {
        Floats scores = load<Floats>(line->bytes + i * sizeof scores);
        visit(scores, i);
        store(line->bytes + i * sizeof scores, scores);
      }
    }
  }

  // Hides what a row must not see, which includes the slots that nobody has written yet.
  void mask(const Row& row, int index) {
    const int padded = round_up(num_keys_, kLineSteps);
    const int begin = min(row.begin - begin_, padded), end = min(row.end - begin_, num_keys_);
    for (int key = 0; key < begin; ++key) *score_at(index, key) = -INFINITY;
    for (int key = max(end, 0); key < padded; ++key) *score_at(index, key) = -INFINITY;
  }

  // Turns scores into weights, and notes how much each row's earlier weights must shrink.
  void weigh(const Row* rows, int num_rows, const Attention& step) {
    if (step.soft_cap) cap(num_rows, step.soft_cap / step.scale);
    for (int row = 0; row < num_rows; ++row) mask(rows[row], row);
    const float scale = step.scale * kLog2E;
    float peaks[kTileRows];
    for (int row = 0; row < num_rows; ++row) {
      Floats largest[kLineSteps / kLanes];
      for (Floats& each : largest) each = splat(-INFINITY);
      for_each_score(row, [&](Floats scores, int i) { largest[i] = max(largest[i], scores); });
      for (Floats each : largest) largest[0] = max(largest[0], each);
      peaks[row] = max(*rows[row].part.peak, max_of(largest[0]) * scale);
    }
    for (int row = 0; row < num_rows; ++row) {
      const Part& part = rows[row].part;
      const float peak = peaks[row];
      Floats totals{};
      for_each_score(row,
                     [&](Floats& scores, int) { totals += scores = exp2(scores * scale - peak); });
      shrink_[row] = exp2(splat(*part.peak - peak))[0];
      *part.peak = peak;
      *part.total = *part.total * shrink_[row] + sum_of(totals);
    }
  }

  template <int Rows, bool InPairs>
  [[gnu::noinline]] void mix(const Row* rows) {
    Line rounded[InPairs ? kBlockKeys / kPageSize * kTileRows : 1];
    for (int row = 0; InPairs && row < Rows; ++row) {
      for (int key = 0; key < num_keys_; key += kLanes) {
        KeyDot::store_inputs(input_at<KeyDot>(rounded + row, key), load_floats(score_at(row, key)));
      }
    }
    for (int column = 0; column < pages_.whole_columns; column += kPanelWidth) {
      const auto mix_at = [&](int row, int half) {
        return rows[row].part.mix + column + half * kLanes;
      };
      Floats sums[Rows][2];
      for_each_sum<Rows>([&](int row, int half) {
        sums[row][half] = load<Floats>(mix_at(row, half)) * shrink_[row];
      });
      for (int key = 0; key < num_keys_; key += kPageSize) {
        // Each pass over the columns fetches its share of what will be scored next.
        Prefetch prefetch{(pages_.latent ? next_.values(key) : next_.keys(key)) +
                          column * kPageSize};
        const T* values = own_.values(key) + column;
        const int count = min(kPageSize, num_keys_ - key);
        if constexpr (InPairs) {
          mix_pairs(sums, rounded + key / kPageSize * kTileRows, count, values, prefetch);
        } else {
          multiply<ValueDot>(sums, scores_ + key / kLineSteps * kTileRows, count, values,
                             pages_.value_size, prefetch);
        }
      }
      for_each_sum<Rows>([&](int row, int half) { store(mix_at(row, half), sums[row][half]); });
    }
  }

  // Two keys at a time, as keys are scored. Their values are paired up as they are loaded.
  template <int Rows>
  INLINE void mix_pairs(Floats (&sums)[Rows][2], const Line* weights, int count, const T* values,
                        Prefetch& prefetch) {
    const auto add = [&](int key, Bits first, Bits second) {
      const Bits halves[] = {(first & 0xFFFF) | second << 16, first >> 16 | (second & 0xFFFF0000)};
      for_each_sum<Rows>([&](int row, int half) {
        const Bits pair = broadcast(weights[row].bytes + key * sizeof(T));
        sums[row][half] = add_products(sums[row][half], pair, Words(halves[half]));
      });
    };
    const int stride = pages_.value_size;
    int key = 0;
    for (; key + 1 < count; key += 2, values += 2 * stride) {
      prefetch.next(), prefetch.next();
      add(key, load<Bits>(values), load<Bits>(values + stride));
    }
    if (key < count) add(key, load<Bits>(values), Bits{});  // the next slot may hold NaN
  }

  void mix_leftover_columns(const Row& row, int index) {
    const int size = pages_.value_size;
    for (int column = pages_.whole_columns; column < size; column += kLanes) {
      Floats sum = load_floats(row.part.mix + column, size - column) * shrink_[index];
      for (int key = 0; key < num_keys_; ++key) {
        const T* value = own_.values(key) + key % kPageSize * size;
        sum += *score_at(index, key) * load_floats(value + column, size - column);
      }
      store_floats(row.part.mix + column, sum, size - column);
    }
  }

  const HeadPages<T>& pages_;
  const BlockPages<T>& own_;
  const BlockPages<T>& next_;
  int begin_, num_keys_;
  Line queries_[kMaxHeadSize / kLineSteps * kTileRows];
  Line scores_[kBlockKeys / kLineSteps * kTileRows];
  float shrink_[kTileRows];
};

// Copies a block's pages of one head into float16, which this thread then reads as pages 0, 1 ...
// So an fp8 cache needs no loops of its own, and all of a span's rows share the cost.
template <Fp8 T>
HeadPages<Half> widen_block(const HeadPages<T>& pages, Cache cache, PageList table, int num_pages) {
  thread_local std::vector<Half> halves;
  halves.resize(max<size_t>(halves.size(), kBlockKeys * (pages.key_size + pages.value_size)));
  cache.key_stride = kPageSize * pages.key_size, cache.value_stride = kPageSize * pages.value_size;
  cache.keys = halves.data(), cache.values = halves.data() + kBlockKeys * pages.key_size;
  const HeadPages<Half> wide(cache, 0);
  const auto copy = [](const T* from, const T* next, int size, Half* to) {
    for (int i = 0; i < kPageSize * size; i += 2 * kLanes) {
      if (i % kLineBytes == 0) __builtin_prefetch(next + i, 0, 2);
      widen(from + i, to + i);
    }
  };
  for (int i = 0; i < num_pages; ++i) {
    const int page = table[i], next = table[i + 1];
    copy(pages.keys(page), pages.keys(next), pages.key_size, wide.keys(i));
    copy(pages.values(page), pages.values(next), pages.value_size, wide.values(i));
  }
  return wide;
}

// Tasks go head by head, so that a thread's next span of a prompt finds most of its keys in cache.
template <class T>
BlockPages<T> pages_of(const Cache& cache, const Attention& step, int task, int begin = 0) {
  const Span& span = step.spans[task % step.num_spans];
  begin = max(begin, span.begin);
  const int entry = span.table_offset + begin / kPageSize * step.table_width;
  return {
      HeadPages<T>(cache, task / step.num_spans % cache.num_kv_heads),
      {step.pages + entry + step.column, step.table_width, ceil_div(span.end - begin, kPageSize)}};
}

// Calls `visit(own, next, begin, end)`, where the last `next` is the first block of `next_task`.
// Blocks end at the same positions wherever a span begins, so a row's sums keep their order.
template <class T>
void for_each_block(const Cache& cache, const Attention& step, int task, int next_task,
                    auto visit) {
  const Span& span = step.spans[task % step.num_spans];
  for (int begin = span.begin, end; begin < span.end; begin = end) {
    end = min(span.end, (begin / kBlockKeys + 1) * kBlockKeys);
    const BlockPages<T> own = pages_of<T>(cache, step, task, begin);
    if constexpr (Fp8<T>) {
      static constexpr int32_t kInOrder[kBlockPages] = {0, 1, 2, 3, 4, 5, 6, 7};
      const int num_pages = ceil_div(end - begin, kPageSize);
      const BlockPages<Half> wide{widen_block(own.head, cache, own.table, num_pages),
                                  {kInOrder, 1, num_pages}};
      visit(wide, wide, begin, end);
    } else {
      const bool is_last = end == span.end;
      visit(own, pages_of<T>(cache, step, is_last ? next_task : task, is_last ? 0 : end), begin,
            end);
    }
  }
}

template <class T>
void attend_span(const Cache& cache, const Attention& step, int task) {
  constexpr int kTileRows = FloatDot<float>::kTileRows;
  const Span& span = step.spans[task % step.num_spans];
  const int kv_head = task / step.num_spans;
  const int group = cache.num_query_heads / cache.num_kv_heads;
  const auto rows_of = [&](int each) {
    return step.spans[each % step.num_spans].num_readers * group;
  };
  const int num_rows = rows_of(task);
  const auto row_at = [&](int index) {
    const Reader& reader = step.readers[span.first_reader + index / group];
    const int head = kv_head * group + index % group;
    const float* query =
        step.queries + (size_t(reader.token) * cache.num_query_heads + head) * cache.head_size;
    return Row{query, reader.first_seen, reader.last_seen + 1,
               Part(cache, step, reader.part, head)};
  };

  if constexpr (WordSpan::kReads<std::conditional_t<Fp8<T>, Half, T>>) {
    if (WordSpan::suits(cache, step, num_rows)) {
      WordSpan words(cache, step, num_rows, row_at);
      int next = task + 1;  // past those of few rows, which fetch for themselves
      while (!WordSpan::suits(cache, step, rows_of(next))) ++next;
      for_each_block<T>(cache, step, task, next,
                        [&](const auto&... block) { words.attend(block...); });
      return words.finish();
    }
  }
  for (int index = 0; index < num_rows; ++index) {
    const Row row = row_at(index);
    *row.part.peak = kNoPeak, *row.part.total = 0;
    std::memset(row.part.mix, 0, cache.value_size * sizeof(float));
  }
  const auto attend_block = [&](const auto& own, const auto& next, int begin, int end) {
    for (int first = 0; first < num_rows; first += kTileRows) {
      const int count = min(kTileRows, num_rows - first);
      Row rows[kTileRows];
      for (int i = 0; i < count; ++i) rows[i] = row_at(first + i);
      const int seen = min(end, rows[count - 1].end);
      if (seen > begin) Block(own, next, begin, seen).attend(rows, count, step);
    }
  };
  for_each_block<T>(cache, step, task, task + 1, attend_block);
}

void merge_parts(const Cache& cache, const Attention& step, size_t token, int head, float unit) {
  const int size = cache.value_size, first = step.first_parts[token],
            end = step.first_parts[token + 1];
  const float sink = step.sinks ? step.sinks[head] * kLog2E : kNoPeak;
  float peak = sink;
  for (int i = first; i < end; ++i) peak = max(peak, *Part(cache, step, i, head).peak);
  float total = step.sinks ? exp2(splat(sink - peak))[0] : 0;
  Floats mix[kMaxHeadSize / kLanes];
  for (int j = 0; j < size; j += kLanes) mix[j / kLanes] = Floats{};
  for (int i = first; i < end; ++i) {
    const Part part(cache, step, i, head);
    const float share = exp2(splat(*part.peak - peak))[0];
    total += share * *part.total;
    for (int j = 0; j < size; j += kLanes)
      mix[j / kLanes] += share * load_floats(part.mix + j, size - j);
  }
  float* out = step.out + (token * cache.num_query_heads + head) * size;
  const size_t gates_at = token * step.gates_token_stride + head * step.gates_head_stride;
  for (int j = 0; j < size; j += kLanes) {
    Floats mixed = mix[j / kLanes] * (unit / total);
    if (step.gates) mixed = times_sigmoid(mixed, load_floats(step.gates + gates_at + j, size - j));
    store_floats(out + j, mixed, size - j);
  }
}

void attend(Pool& pool, const Cache& cache, const Attention& given) {
  const float unit = cache.type == Type::fp8_e4m3 ? kWidenedUnit<E4M3> : 1;
  Attention step = given;
  step.scale *= unit;
  with_cache_type(cache.type, [&]<class T>(T) {
    pool.run(cache.num_kv_heads * step.num_spans,
             [&](int task) { attend_span<T>(cache, step, task); });
  });
  pool.run(ceil_div(step.tokens, kMergeTaskTokens), [&](int task) {
    const int first = task * kMergeTaskTokens, end = min(step.tokens, first + kMergeTaskTokens);
    for (int token = first; token < end; ++token) {
      for (int head = 0; head < cache.num_query_heads; ++head)
        merge_parts(cache, step, token, head, unit);
    }
  });
}

}  // namespace
}  // namespace sapwood
