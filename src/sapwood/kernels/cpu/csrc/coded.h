// Products with GGUF's block types, against activations of 8 bits with a scale for each 32.
//
// The codes of 32 inputs are unpacked once, and meet the tile's rows a few at a time.
// Unsigned codes have a *centre*, and a sum starts at minus what that will add. So the sum of a set
// may wrap on the way, but ends in range.
#pragma once

#include "codings.h"

#ifdef __ARM_FEATURE_MATMUL_INT8
#include "i8mm.h"
#endif

namespace sapwood {
namespace {

// Wide codes have 8 bits, and the others up to 6.
template <bool Wide>
struct CodedDot : Dot<uint8_t, int8_t, Floats, 64> {
  static constexpr Scales kScales = Scales::coded;
  static constexpr int kTileRows = 60;  // which share the cost of unpacking
};

// Of one row's 32 activations. Pairs are by quad, which is 16 of them.
template <bool Wide>
struct CodedInputs {
  float scale;
  float total, totals[2];     // as rounded, which a weight's base multiplies
  uint32_t start, starts[2];  // for a centre of 16, and of 32
};

// Sixteen products of 8 bits would not fit a lane. So a set is that of one quad, and is scaled to
// keep its sum in range. Widening the sum multiplies it anyway, by its own share of the scale.
template <>
struct CodedInputs<true> {
  float scale;
  uint32_t starts[2], multiples[2];
};

template <bool Wide>
struct GroupScale<CodedDot<Wide>> {
  CodedInputs<Wide> blocks[2];
};

// What a sum starts from, given those of the activations: of each lane's set, or of all.
INLINE uint32_t start_of(Bits sums, uint32_t centre) {
  return kSumsInSets ? word_of(sums * -centre) : sums[0] * -centre;
}

template <bool Wide>
INLINE void round_block(const Floats* x, std::byte* to, CodedInputs<Wide>& out) {
  Floats factors[2];
  if constexpr (Wide && kSumsInSets) {
    // Once rounded, a set's sizes total at most 255, and a pair's sum, which saturates, 128.
    constexpr float kSetLimit = 250, kPairLimit = 126.5f;
    constexpr int kMaxMultiple = 4096;  // 255 x 128 x 4 sets times that fit in 31 bits
    Floats needs[2];
    for (int quad = 0; quad < 2; ++quad) {
      Floats total{}, pair{};
      for (int i = 0; i < kQuadVectors; ++i) {
        const Floats own = x[quad * kQuadVectors + i];
        total += abs(own), pair = max(pair, max(abs(own), abs(own + partners_of(own))));
      }
      total = set_sums(total);
      pair = over_sets(pair, [](Floats a, Floats b) { return max(a, b); });
      needs[quad] = max(pair * (1 / kPairLimit), total * (1 / kSetLimit));  // NaN, if total is
    }
    const float unit = out.scale =
        scale_for(2 * kLanes, kMaxMultiple, [&](int i) { return needs[i / kLanes]; });
    for (int quad = 0; quad < 2; ++quad) {
      const Floats above = needs[quad] * (1 / unit) + 1 + kRounder;
      out.multiples[quad] = word_of(Bits(above));
      factors[quad] = 1 / ((above - kRounder) * unit);
    }
  } else {
    out.scale = scale_for(kCodedInputs, 127, [&](int i) { return x[i / kLanes]; });
    factors[0] = factors[1] = splat(1 / out.scale);
  }
  Bits sums[2];
  for (int quad = 0; quad < 2; ++quad) {
    const Bits lanes = round_quad(x + quad * kQuadVectors, factors[quad], to + kQuadInputs * quad);
    sums[quad] = kSumsInSets ? set_sums(lanes) : Bits{} + sum_of(lanes);
    out.starts[quad] = start_of(sums[quad], Wide ? 128 : 32);
    if constexpr (!Wide) {
      out.totals[quad] = out.scale * int32_t(sums[quad][0] + (kSumsInSets ? sums[quad][2] : 0));
    }
  }
  if constexpr (!Wide) {
    out.total = out.totals[0] + out.totals[1], out.start = start_of(sums[0] + sums[1], 16);
  }
}

template <bool Wide>
void round_group(const Floats* x, int, Line* row, GroupScale<CodedDot<Wide>>& line) {
  for (int block = 0; block < 2; ++block) {
    round_block(x + block * kCodedInputs / kLanes, row->bytes + block * kCodedInputs,
                line.blocks[block]);
  }
}

// Of some rows' bytes times a panel's.
template <int Rows>
class PlainSums {
 public:
  INLINE explicit PlainSums(auto start_of) {
    for_each_sum<Rows>([&](int row, int half) { sums_[row][half] = ByteSum(start_of(row)); });
  }
  INLINE void add_quad(const Line* x, size_t at, auto weights_of) {
    add_steps(sums_, x, at, weights_of);
  }
  INLINE ByteSum at(int row, int half) const { return sums_[row][half]; }

 private:
  ByteSum sums_[Rows][2];
};

// For codes that were unpacked for several rows, and then passed through `cross_steps`.
#ifdef __ARM_FEATURE_MATMUL_INT8
template <int Rows>
using TileSums = CrossedSums<Rows>;
#else
template <int Rows>
using TileSums = PlainSums<Rows>;
INLINE void cross_steps(Bytes&, Bytes&) {}
#endif

// 32 inputs of a panel: the scales of both its strips, and the product with some rows.
template <Coding C>
struct CodedBlock {
  using D = CodedDot<C.is_wide()>;
  static constexpr int kGroups = kCodedInputs / C.group;
  // Sums of up to 4 bits fit as they are. What the centre leaves of the zero joins the base.
  static constexpr int kZero = C.is_signed() ? 0 : C.zero;
  static constexpr int kCentre = C.bits == 5 ? 16 : kZero >= 16 ? kZero : 0;
  static constexpr bool kHasBase = C.has_minimum || kCentre != kZero;
  static constexpr bool kByQuad = (C.is_wide() && kCentre) || kGroups == 2;
  static constexpr bool kHasFactors = kGroups == 2 && kSumsInSets;  // which apply groups' scales
  static constexpr int kRows = SAPWOOD_VECTOR_BITS == 256 ? 5 : 4;  // that meet the codes together

  Bits factors[2][kGroups];
  Floats span_scales[2], span_minima[2], scales[2][kGroups], bases[2][kGroups];

  INLINE void start_span(const CodedStrip<C> (&strips)[2]) {
    for_each_sum<1>([&](int, int half) {
      span_scales[half] = strips[half].scale(), span_minima[half] = strips[half].minimum();
    });
  }

  INLINE void start_block(const CodedStrip<C> (&strips)[2], int block) {
    for_each_sum<kGroups>([&](int i, int half) {
      const Ints own = strips[half].scale_of(block * kGroups + i);
      const Floats scale = span_scales[half] * floats_of(own);
      if (kHasFactors) factors[half][i] = (Bits(own) & 0xFFFF) | Bits(own) << 16;
      if (!kHasFactors) scales[half][i] = scale;
      if (!kHasBase) return;
      const Floats base =
          span_minima[half] * floats_of(strips[half].minimum_of(block * kGroups + i));
      const Floats rest = scale * float(kCentre - kZero);
      bases[half][i] = kCentre == kZero ? base : C.has_minimum ? base + rest : rest;
    });
  }

  // `x` and `x_scales` are the first row's, and `part` is the half of their line.
  template <template <int> class Sums, int Rows>
  INLINE void add_to(Floats (*out)[2], const Line* x, const GroupScale<D>* x_scales, size_t part,
                     auto codes_of) const {
    constexpr int kRuns = kByQuad ? 2 : 1, kQuads = 2 / kRuns;
    Ints totals[2][Rows][2];
#pragma GCC unroll 2
    for (int run = 0; run < kRuns; ++run) {
      Sums<Rows> sums([&](int row) {
        const auto& own = x_scales[row].blocks[part];
        if constexpr (kByQuad || C.is_wide()) {
          return kCentre ? broadcast(own.starts + run) : Bits{};
        } else {
          return kCentre ? broadcast(&own.start) : Bits{};
        }
      });
#pragma GCC unroll 2
      for (int quad = run; quad < run + kQuads; ++quad) {
        sums.add_quad(x, part * kCodedInputs + quad * kQuadInputs,
                      [&](int step, int half) { return codes_of(4 * quad + step, half); });
      }
      for_each_sum<Rows>([&](int row, int half) {
        Bits by = kHasFactors ? factors[half][run % kGroups] : kOnce;
        if constexpr (C.is_wide()) by = broadcast(x_scales[row].blocks[part].multiples + run);
        totals[run][row][half] = widen_sums(sums.at(row, half), by);
      });
    }
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const CodedInputs<C.is_wide()> own = x_scales[row].blocks[part];  // before `out` is written
      for_each_sum<1>([&](int, int half) {
        const Ints first = totals[0][row][half], second = kByQuad ? totals[1][row][half] : Ints{};
        Floats sum =
            floats_of(first + second) * (kHasFactors ? span_scales[half] : scales[half][0]);
        if constexpr (kGroups == 2 && !kHasFactors) {
          sum = fused(floats_of(first) * scales[half][0], floats_of(second), scales[half][1]);
        }
        Floats y = out[row][half];
        if constexpr (kHasBase) {
          y = fused(y, bases[half][0], splat(kGroups == 2 ? own.totals[0] : own.total));
          if constexpr (kGroups == 2) y = fused(y, bases[half][1], splat(own.totals[1]));
        }
        out[row][half] = fused(y, sum, splat(own.scale));
      });
    }
  }

 private:
  INLINE static Floats fused(Floats sum, Floats a, Floats b) { return sum + a * b; }
};

// A tile times a panel, which is each span's two strips in turn. One row keeps its sums and the
// codes in registers, and gets the same bits.
template <Coding C, bool OneRow, class D>
[[gnu::noinline]] void multiply_strips(int rows, Floats (*out)[2], const Line* x,
                                       const GroupScale<D>* x_scales, const uint8_t* w, int inputs,
                                       Prefetch prefetch) {
  using Block = CodedBlock<C>;
  constexpr unsigned kBlocks = C.span / kCodedInputs, kStripBytes = CodedStrip<C>::kBytes;
  Floats sums[1][2] = {};
  for (int row = 0; row < rows; ++row) out[row][0] = out[row][1] = Floats{};
  const auto* fetched = static_cast<const std::byte*>(prefetch.address);
  for (unsigned first = 0; first < unsigned(inputs) / kCodedInputs; first += kBlocks) {
    const CodedStrip<C> strips[] = {{w}, {w + kStripBytes}};
    w += 2 * kStripBytes;
    Block weights;
    weights.start_span(strips);
#pragma GCC unroll 1
    for (unsigned block = 0; block < kBlocks; ++block) {
      constexpr int kBytes = ceil_div(2 * kStripBytes, kBlocks);
      for (int i = 0; i < ceil_div(kBytes, kLineBytes); ++i) {
        __builtin_prefetch(fetched + i * prefetch.stride, 0, 2);
      }
      fetched += kBytes * unsigned(prefetch.stride) / kLineBytes;
      weights.start_block(strips, block);
      const size_t line = (first + block) / 2 * D::kTileRows, part = (first + block) % 2;
      const auto unpack = [&](int step, int half) { return strips[half].codes(block, step); };
      if constexpr (OneRow) {
        weights.template add_to<PlainSums, 1>(sums, x + line, x_scales + line, part, unpack);
        continue;
      }
      Bytes codes[kBlockSteps][2];
      const auto unpacked = [&](int step, int half) { return codes[step][half]; };
      for_each_sum<kBlockSteps / 2>([&](int i, int half) {
        Bytes first = unpack(2 * i, half), second = unpack(2 * i + 1, half);
        cross_steps(first, second);
        codes[2 * i][half] = first, codes[2 * i + 1][half] = second;
      });
      const auto add = [&]<int Rows>(size_t row) __attribute__((always_inline)) {
        asm volatile("" : : "r"(codes), "r"(&weights) : "memory");  // leaves the registers free
        const size_t at = line + row;
        weights.template add_to<TileSums, Rows>(out + row, x + at, x_scales + at, part, unpacked);
      };
      int row = 0;
      for (; row + Block::kRows <= rows; row += Block::kRows) {
        add.template operator()<Block::kRows>(row);
      }
      for (; row + 2 <= rows; row += 2) add.template operator()<2>(row);
      if (row < rows) add.template operator()<1>(row);
    }
  }
  if (OneRow) out[0][0] = sums[0][0], out[0][1] = sums[0][1];
}

template <bool Wide>
INLINE void multiply_coded(CodedDot<Wide>, Format format, int rows, auto... arguments) {
  with_coding(format, [&]<Coding C>() {
    if constexpr (C.is_wide() == Wide) {
      if (rows == 1) return multiply_strips<C, true>(rows, arguments...);
      multiply_strips<C, false>(rows, arguments...);
    }
  });
}

// Between a row of a file and a column of a panel. What is written must start as zeros.
template <bool Packs>
void transfer_coded(const Matrix& matrix, uint8_t* panel, int column, void* rows, size_t row) {
  with_coding(matrix.format, [&]<Coding C>() {
    const int spans = matrix.inputs / C.span;
    uint8_t* file = static_cast<uint8_t*>(rows) + row * spans * C.file_bytes;
    uint8_t* strip = panel + column / kLanes * CodedStrip<C>::kBytes;
    for (int i = 0; i < spans; ++i, file += C.file_bytes, strip += 2 * CodedStrip<C>::kBytes) {
      CodedSpan<C> span;
      if constexpr (Packs) {
        span.template in_file<true>(file), span.template in_strip<false>(strip, column % kLanes);
      } else {
        span.template in_strip<true>(strip, column % kLanes), span.template in_file<false>(file);
      }
    }
  });
}

// The numbers that a column stands for.
inline void read_coded(const Matrix& matrix, const uint8_t* panel, int column, float* out) {
  with_coding(matrix.format, [&]<Coding C>() {
    const int lane = column % kLanes;
    for (int first = 0; first < matrix.inputs; first += 4) {
      const int index = first / C.span * 2 + column / kLanes;
      const CodedStrip<C> strip{panel + index * CodedStrip<C>::kBytes};
      const int at = first % C.span, group = at / C.group;
      const float scale = strip.scale()[lane] * strip.scale_of(group)[lane];
      const float base = strip.minimum()[lane] * strip.minimum_of(group)[lane];
      const Bytes codes = strip.codes(at / kCodedInputs, at % kCodedInputs / 4);
      for (int i = 4 * lane; i < 4 * lane + 4; ++i) {
        *out++ = scale * (C.is_signed() ? int8_t(codes[i]) : codes[i] - C.zero) + base;
      }
    }
  });
}

}  // namespace
}  // namespace sapwood
