// Products with the GGUF types whose every 32 weights take a scale of their own.
//
// Every 32 activations have a scale too, which is a whole multiple of their row's *unit*. Where
// sums are in sets, widening them multiplies by it for nothing.
#pragma once

#include "byte_sums.h"
#include "codings.h"

namespace sapwood {
namespace {

// Wide codes have 8 bits, and the others up to 5.
template <bool Wide>
struct ScaledDot : CodedDot<64> {
  // Sixteen products of 8 bits would not fit a set. So a run is then one quad, and each of its sets
  // has a multiple that keeps it in range.
  static constexpr int kRuns = Wide && kSumsInSets ? 2 : 1;
};

// Of one row's 32 activations.
template <int Runs>
struct BlockInputs {
  uint32_t starts[Runs];     // for a centre of 128 if codes are wide, and otherwise of 16
  uint32_t multiples[Runs];  // those of both sets, or else one float
  float total;               // as rounded and in units, which a weight's base multiplies
};

template <bool Wide>
struct GroupScale<ScaledDot<Wide>> {
  float unit;
  BlockInputs<ScaledDot<Wide>::kRuns> blocks[2];
};

// The least scale of a run's activations, or of each lane's set if the run is a quad.
template <int Quads>
INLINE Floats scale_needed(const Floats* x) {
  Floats peaks = abs(x[0]), sizes = peaks;
  for (int i = 1; i < Quads * kQuadVectors; ++i) peaks = max(peaks, abs(x[i])), sizes += abs(x[i]);
  if (Quads > 1) return splat(max_of(peaks) * (1 / 127.f));
  // Once rounded, a set's sizes total at most 255, and a pair's sum, which saturates, 128.
  for (int i = 0; i < kQuadVectors; ++i) peaks = max(peaks, abs(x[i] + partners_of(x[i])));
  peaks = over_sets(peaks, [](Floats a, Floats b) { return max(a, b); });
  return max(peaks * (1 / 127.f), set_sums(sizes) * (1 / 250.f));
}

template <bool Wide>
void convert_row(const Floats* x, int inputs, Line* row, GroupScale<ScaledDot<Wide>>* scales) {
  using D = ScaledDot<Wide>;
  constexpr int kQuads = 2 / D::kRuns, kRunInputs = kQuads * kQuadInputs;
  constexpr uint32_t kCentre = Wide ? 128 : 16;
  // No set needs over 8/250 of its largest number, which is under 2^14 units: 4 sets fit 31 bits.
  const float unit = scale_for(inputs, 127 * 4000, [&](int i) { return x[i / kLanes]; });
  // In two passes, since each run alone is a long chain of steps that wait for one another.
  constexpr int kPassInputs = 256;
  for (unsigned first = 0; first < unsigned(inputs); first += kPassInputs) {
    const unsigned end = min<unsigned>(inputs, first + kPassInputs);
    Ints multiples[kPassInputs / kRunInputs];
    for (unsigned at = first; at < end; at += kRunInputs) {
      multiples[(at - first) / kRunInputs] =
          whole_multiples(scale_needed<kQuads>(x + at / kLanes), unit);
    }
    for (unsigned at = first; at < end; at += kRunInputs) {
      const Ints whole = multiples[(at - first) / kRunInputs];
      const Floats multiple = floats_of(whole), factors = 1 / (multiple * unit);
      const size_t line = at / kLineBytes * D::kTileRows, run = at / kRunInputs % D::kRuns;
      Bits sums{};
      for (int i = 0; i < kRunInputs; i += kQuadInputs) {
        sums += round_quad(x + (at + i) / kLanes, factors, row[line].bytes + at % kLineBytes + i);
      }
      scales[line].unit = unit;
      auto& out = scales[line].blocks[at / kCodedInputs % 2];
      out.starts[run] = kSumsInSets ? word_of(set_sums(sums) * -kCentre) : sum_of(sums) * -kCentre;
      out.multiples[run] = kSumsInSets ? word_of(Bits(whole)) : Bits(multiple)[0];
      if (!Wide) out.total = multiple[0] * int32_t(sum_of(sums));
    }
  }
}

// A panel's product with a tile, as `multiply_strips` drives it.
template <Coding C>
class ScaledProduct {
 public:
  using D = ScaledDot<C.is_wide()>;
  static constexpr int kInputs = kCodedInputs;  // in a block, whose codes are unpacked together

  INLINE explicit ScaledProduct(int) {}

  INLINE static Bytes codes(CodedStrip<C> strip, int block, int step) {
    return strip.codes(block, step);
  }

  INLINE void start_block(const CodedStrip<C> (&strips)[2], int block) {
    for_each_sum<1>([&](int, int half) {
      scales_[half] = strips[half].scale() * floats_of(strips[half].scale_of(block));
      const Floats rest = scales_[half] * float{kCentre - kZero};
      bases_[half] = !C.has_minimum ? rest : strips[half].minimum() + (kCentre ? rest : -Floats{});
    });
  }

  // `x` and `x_scales` are those of row `first`, and `input` is where the block begins.
  template <class Sums, int Rows>
  INLINE void add_block(Floats (*out)[2], size_t first, const Line* x,
                        const GroupScale<D>* x_scales, size_t input, auto codes_of) {
    const size_t at = input % kLineBytes;
    const auto inputs_of = [&](int row) -> auto& { return x_scales[row].blocks[at / kInputs]; };
    Ints totals[Rows][2] = {};
#pragma GCC unroll 2
    for (int run = 0; run < D::kRuns; ++run) {
      const auto start_of = [&](int row) {
        return kCentre ? broadcast(inputs_of(row).starts + run) : Bits{};
      };
      const Sums sums = sum_run<Sums, kBlockSteps / D::kRuns>(run, x, at, start_of, codes_of);
      for_each_sum<Rows>([&](int row, int half) {
        const Bits multiples = broadcast(inputs_of(row).multiples + run);
        totals[row][half] = in_order(totals[row][half] + widen_sums(sums.at(row, half), multiples));
      });
    }
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const auto own = inputs_of(row);  // before `out` is written
      for_each_sum<1>([&](int, int half) {
        Floats sum = floats_of(totals[row][half]), y = out[first + row][half];
        if (!kSumsInSets) sum *= Floats(broadcast(own.multiples));
        if (kHasBase) y = y + bases_[half] * own.total;
        out[first + row][half] = y + sum * scales_[half];
      });
    }
  }

  INLINE static void end_span(int, Floats (*)[2], const CodedStrip<C> (&)[2],
                              const GroupScale<D>*) {}

  INLINE static void finish(int rows, Floats (*out)[2], const GroupScale<D>* x_scales) {
    for (int row = 0; row < rows; ++row) {
      for_each_sum<1>([&](int, int half) { out[row][half] *= x_scales[row].unit; });
    }
  }

 private:
  // Sums of 4 bits fit as they are. What the centre leaves of the zero joins the base.
  static constexpr int kZero = C.is_signed() ? 0 : C.zero;
  static constexpr int kCentre = C.bits == 5 ? 16 : kZero >= 16 ? kZero : 0;
  static constexpr bool kHasBase = C.has_minimum || kCentre != kZero;

  Floats scales_[2], bases_[2];
};

}  // namespace
}  // namespace sapwood
