// Products with GGUF's K-quants, in which a span's sum is made wholly of integers.
//
// Each group of weights has a whole multiple of its span's scale, and each group of activations is
// given one of theirs. Where sums are in sets, two groups lie interleaved and have a set each. So
// one instruction widens and scales the products of both, and floats are used once in 256 inputs.
#pragma once

#include <utility>

#include "byte_sums.h"
#include "codings.h"

namespace sapwood {
namespace {

template <int Group>
struct KQuantDot : CodedDot<kSpanInputs> {
  static constexpr int kGroups = kSpanInputs / Group;
  // A group's sum fits 16 bits. Of 16, which meet codes within 32 of their centre, the sizes total
  // at most this. Of 32, which meet codes up to 31, the positive ones do, and the negative ones.
  static constexpr int kMaxTotal = Group == 16 ? 1023 : 1056;
  // The span's sum then fits 32 bits, with groups' scales up to 128 and 63.
  static constexpr int kMaxMultiple = Group == 16 ? 32 : 124;
  static constexpr int kTotalUnit = ceil_div(kMaxTotal * kMaxMultiple, 32767);
};

template <int Group>
struct GroupScale<KQuantDot<Group>> {
  static constexpr int kGroups = KQuantDot<Group>::kGroups;
  using Lane = std::conditional_t<kSumsInSets, uint16_t, uint32_t>;  // a run's make a word

  float unit;
  Lane multiples[kGroups];
  int16_t totals[kGroups];                 // of the rounded activations, in `kTotalUnit`s of `unit`
  Lane starts[Group == 16 ? kGroups : 2];  // for a centre of 32
};

// Rounds a span of activations, in three stages. In its vectors a lane stands for a group, and
// those beyond the last group repeat the first.
template <int Group>
class SpanRounding {
 public:
  using D = KQuantDot<Group>;

  INLINE void measure(const Floats* x) {
    for (int v = 0; v < kVectors; ++v) {
      const auto over_groups = [&](auto of, auto combine) __attribute__((always_inline)) {
        asm volatile("" : : : "memory");  // reading them again costs less than spilling them
        return reduce_each(combine, [&](int lane) {
          const Floats* group = x + (v * kLanes + lane) % D::kGroups * kEach;
          Floats all = of(group[0]);
          for (int i = 1; i < kEach; ++i) all = combine(all, of(group[i]));
          return all;
        });
      };
      const auto size = [](Floats a) { return abs(a); };
      const Floats peaks = over_groups(size, [](Floats a, Floats b) { return max(a, b); });
      Floats totals = over_groups(size, kPlus);
      if (Group == 32) totals = (totals + abs(over_groups([](Floats a) { return a; }, kPlus))) / 2;
      // Rounding adds at most a half to each. This is NaN if the total is.
      needs_[v] = max(peaks * (1 / 127.f), totals * (1.f / (D::kMaxTotal - Group / 2)));
    }
  }

  INLINE void choose_scales() {
    unit_ =
        scale_for(kVectors * kLanes, D::kMaxMultiple, [&](int i) { return needs_[i / kLanes]; });
    for (int v = 0; v < kVectors; ++v) {
      multiples_[v] = Bits(whole_multiples(needs_[v], unit_));
      store(factors_ + v * kLanes, 1 / (floats_of(Ints(multiples_[v])) * unit_));
    }
  }

  INLINE void write(const Floats* x, Line* row, GroupScale<D>& out) const {
    uint16_t pairs[D::kGroups][Group / 2];  // of bytes
    out.unit = unit_;
    for (int v = 0; v < kVectors; ++v) {
      constexpr int kCount = min(kLanes, D::kGroups);
      Bits lanes[kCount];
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) {
        const int group = v * kLanes + i;
        const auto quad = [&](int first) {
          return round_quad(x + (group * Group + first) / kLanes, splat(factors_[group]),
                            pairs[group] + first / 2);
        };
        lanes[i] = in_order(Group == kQuadInputs ? quad(0) : quad(0) + quad(kQuadInputs));
      }
      const Bits sums = reduce_each(kPlus, [&](int lane) { return lanes[lane % kCount]; });
      const auto write = [&]<class T>(T* to, Bits values) {
        const auto narrow = __builtin_convertvector(values, Vector<T>);
        std::memcpy(to + v * kLanes, &narrow, kCount * sizeof(T));
      };
      write(out.multiples, multiples_[v] & 0xFFFF);
      write(out.totals, Bits(nearest(floats_of(Ints(sums * multiples_[v])) / D::kTotalUnit)));
      if (Group == 16) write(out.starts, sums * -32u);
    }
    constexpr int kLineGroups = kLineBytes / Group;
    for (int line = 0; line < kSpanInputs / kLineBytes; ++line) {
      interleave<Group, kLineBytes, true>(pairs[line * kLineGroups], row + line * D::kTileRows);
    }
  }

 private:
  static constexpr int kEach = Group / kLanes, kVectors = ceil_div(D::kGroups, kLanes);
  static constexpr auto kPlus = [](auto a, auto b) { return a + b; };

  Floats needs_[kVectors];
  Bits multiples_[kVectors];
  float unit_, factors_[kVectors * kLanes];
};

// Several spans take each stage together, since each alone is a long chain of steps that wait.
template <int Group>
[[gnu::noinline]] void convert_row(const Floats* x, int inputs, Line* row,
                                   GroupScale<KQuantDot<Group>>* scales) {
  constexpr int kRows = KQuantDot<Group>::kTileRows, kTogether = 8, kEach = kSpanInputs / kLanes;
  for (int left = inputs / kSpanInputs; left > 0; left -= kTogether) {
    SpanRounding<Group> spans[kTogether];
    const int count = min(left, kTogether);
#pragma GCC unroll 1
    for (int i = 0; i < count; ++i) spans[i].measure(x + i * kEach);
#pragma GCC unroll 1
    for (int i = 0; i < count; ++i) spans[i].choose_scales();
#pragma GCC unroll 1
    for (int i = 0; i < count; ++i, x += kEach, scales += kRows) {
      spans[i].write(x, row, *scales);
      row += kSpanInputs / kLineBytes * kRows;
    }
  }
}

// A panel's product with a tile, as `multiply_strips` drives it.
template <Coding C>
class KQuantProduct {
 public:
  using D = KQuantDot<C.group>;
  static constexpr int kInputs = kLineBytes;  // in a block, whose codes are unpacked together

  INLINE explicit KQuantProduct(int rows) {
    for (int row = 0; row < rows; ++row) totals_[row][0] = totals_[row][1] = Ints{};
  }

  INLINE static Bytes codes(CodedStrip<C> strip, int block, int step) {
    return Bytes(Bits(strip.codes(2 * block + step / kBlockSteps, step % kBlockSteps)) * kGain);
  }

  INLINE void start_block(const CodedStrip<C> (&strips)[2], int block) {
    for_each_sum<kRuns>([&](int run, int half) {
      const int group = (block * kRuns + run) * kRunGroups;
      const Ints first = strips[half].scale_of(group);
      scales_[run][half] = kSumsInSets ? pair(first, strips[half].scale_of(group + 1)) : first;
    });
  }

  // `x` and `x_scales` are those of row `first`, and `input` is where the block begins.
  template <class Sums, int Rows>
  INLINE void add_block(Floats (*)[2], size_t first, const Line* x, const GroupScale<D>* x_scales,
                        size_t input, auto codes_of) {
#pragma GCC unroll 4
    for (int run = 0; run < kRuns; ++run) {
      if (Rows > 1) asm volatile("" : : : "memory");  // or the totals stay in registers
      const size_t group = input % kSpanInputs / C.group + run * kRunGroups;
      const auto start_of = [&](int row) {
        return C.zero ? broadcast(x_scales[row].starts + group) : Bits{};
      };
      const Sums sums = sum_run<Sums, kLineSteps / kRuns>(run, x, 0, start_of, codes_of);
      Ints terms[Rows][2];  // which are added late where `PlainSums` does that
      for_each_sum<Rows>([&](int row, int half) {
        const Ints before = kSumsInSets ? Ints{} : totals_[first + row][half];
        const Bits multiples = broadcast(x_scales[row].multiples + group);
        terms[row][half] = add_scaled(before, sums.at(row, half), scales_[run][half], multiples);
      });
      for_each_sum<Rows>([&](int row, int half) {
        Ints& total = totals_[first + row][half];
        total =
            kSumsInSets ? in_order(Ints(Bits(total) + Bits(terms[row][half]))) : terms[row][half];
      });
    }
  }

  INLINE void end_span(int rows, Floats (*out)[2], const CodedStrip<C> (&strips)[2],
                       const GroupScale<D>* x_scales) {
    constexpr int kPairs = D::kGroups / 2;
    Words minima[kPairs][2];
    Floats scales[2], bases[2];
    for_each_sum<1>([&](int, int half) {
      scales[half] = strips[half].scale() / kGain;
      bases[half] = strips[half].minimum() * D::kTotalUnit;
    });
    for_each_sum<kPairs>([&](int i, int half) {
      const Ints both = pair(strips[half].minimum_of(2 * i), strips[half].minimum_of(2 * i + 1));
      minima[i][half] = arrange_pairs(Words(both));
    });
    for (int row = 0; row < rows; ++row) {
      const auto* totals = reinterpret_cast<const std::byte*>(x_scales[row].totals);
      const Floats unit = splat(x_scales[row].unit);
      Ints shifts[2] = {};
      if constexpr (C.has_minimum) {
        for_each_sum<kPairs>([&](int i, int half) {
          shifts[half] = add_step(shifts[half], totals, i, minima[i][half]);
        });
      }
      for_each_sum<1>([&](int, int half) {
        Floats sum = floats_of(std::exchange(totals_[row][half], Ints{})) * scales[half];
        if (C.has_minimum) sum = multiply_add(sum, floats_of(shifts[half]), bases[half]);
        out[row][half] = multiply_add(out[row][half], sum, unit);
      });
    }
  }

  INLINE static void finish(int, Floats (*)[2], const GroupScale<D>*) {}

 private:
  static constexpr int kRunGroups = kSumsInSets ? 2 : 1, kRuns = kInputs / C.group / kRunGroups;
  static constexpr unsigned kGain = C.zero ? 32 / C.zero : 1;  // so that every centre is 32

  INLINE static Ints pair(Ints low, Ints high) {
    return Ints((Bits(low) & 0xFFFF) | Bits(high) << 16);
  }

  Ints scales_[kRuns][2], totals_[D::kTileRows][2];
};

}  // namespace
}  // namespace sapwood
