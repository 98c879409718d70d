// Products with GGUF's block types, against activations of 8 bits with a scale for each 32.
//
// The codes of 32 inputs are unpacked once, and meet the tile's rows a few at a time.
// Without VNNI, products are added in 16-bit lanes: each sums a *set*, the first or the last two
// inputs of some steps. Codes are unsigned, so a lane starts at minus what their *centre* will add.
// It may wrap on the way, but ends in range.
#pragma once

#include "codings.h"

namespace sapwood {
namespace {

constexpr bool kHasVnni = SAPWOOD_VECTOR_BITS == 512;

// Wide codes have 8 bits, and the others up to 6.
template <bool Wide>
struct CodedDot : Dot<uint8_t, int8_t, Floats, 64> {
  static constexpr Scales kScales = Scales::coded;
  static constexpr int kTileRows = 24;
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

using Step = Vector<float, 4>;
using StepInts = Vector<int32_t, 4>;

INLINE Step sizes_of(Step x) { return Step(StepInts(x) & 0x7FFFFFFF); }
INLINE auto partners_of(auto x) { return __builtin_shufflevector(x, x, 1, 0, 3, 2); }
INLINE Step larger_of(Step a, Step b) { return a > b ? a : b; }

// Rounds a quad, and returns the sums of its inputs by their place in a step.
INLINE StepInts round_quad(const Step* x, Step factors, std::byte* to) {
  StepInts steps[4];
  for (int i = 0; i < 4; ++i) {
    steps[i] = StepInts(x[i] * factors + kRounder) - std::bit_cast<int32_t>(kRounder);
  }
  Vector<int32_t, 16> all;
  std::memcpy(&all, steps, sizeof all);
  store(to, __builtin_convertvector(__builtin_convertvector(all, Vector<int16_t, 16>),
                                    Vector<int8_t, 16>));
  // Unsigned, since what NaN became may be any number.
  using Wrapping = Vector<uint32_t, 4>;
  return StepInts(Wrapping(steps[0]) + Wrapping(steps[1]) + Wrapping(steps[2]) + Wrapping(steps[3]))
         << 16 >> 16;
}

// A word of the sums that `add_codes` starts from.
INLINE uint32_t start_of(StepInts sums, int centre) {
  sums = (sums + partners_of(sums)) * -centre;
  return kHasVnni ? sums[0] + sums[2] : uint16_t(sums[0]) | uint32_t(sums[2]) << 16;
}

template <bool Wide>
INLINE void round_block(const Floats* from, std::byte* to, CodedInputs<Wide>& out) {
  Step x[kBlockSteps], factors[2];
  std::memcpy(x, from, sizeof x);
  out.scale = scale_for(kCodedInputs, 127, [&](int i) { return from[i / kLanes]; });
  if constexpr (Wide && !kHasVnni) {
    // A set's sizes total at most 255 once rounded, and a pair's sum, which saturates, 128. So no
    // set needs over 4.1 times the plain scale, and its multiple has 15 bits.
    constexpr float kSetLimit = 250, kPairLimit = 126.5f, kParts = 1024;
    const float unit = out.scale = max(0x1p-126f, out.scale / kParts);
    for (int quad = 0; quad < 2; ++quad) {
      Step total{}, pair{};
      for (const Step* own = x + 4 * quad; own < x + 4 * quad + 4; ++own) {
        total += sizes_of(*own);
        pair = larger_of(pair, larger_of(sizes_of(*own), sizes_of(*own + partners_of(*own))));
      }
      const Step needs = larger_of((total + partners_of(total)) * (1 / kSetLimit),
                                   larger_of(pair, partners_of(pair)) * (1 / kPairLimit));
      const Step above = needs * (1 / unit) + 1 + kRounder;
      out.multiples[quad] = uint16_t(StepInts(above)[0]) | uint32_t(StepInts(above)[2]) << 16;
      factors[quad] = 1 / ((above - kRounder) * unit);
    }
  } else {
    factors[0] = factors[1] = Step{} + 1 / out.scale;
  }
  StepInts sums[2];
  for (int quad = 0; quad < 2; ++quad) {
    sums[quad] = round_quad(x + 4 * quad, factors[quad], to + 16 * quad);
    out.starts[quad] = start_of(sums[quad], Wide ? 128 : 32);
    if constexpr (!Wide) out.totals[quad] = out.scale * sum_of(sums[quad]);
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

// sums + a step of codes against four signed bytes. Without VNNI each word is two sets' sums.
INLINE Bits add_codes(Bits sums, Bits x, Bits codes) {
  using Sets = Vector<uint16_t, 2 * kLanes>;
#if SAPWOOD_VECTOR_BITS == 512
  return Bits(Int8Dot::add(Ints(sums), x, codes));
#elif SAPWOOD_VECTOR_BITS == 256
  sums = Bits(Sets(sums) + Sets(_mm256_maddubs_epi16(__m256i(codes), __m256i(x))));
  asm volatile("" : "+x"(sums));  // or the compiler regroups the additions, and spills
  return sums;
#else
  using Signed = Vector<int16_t, 2 * kLanes>;
  return Bits(Sets(sums) + (Sets(codes) & 255) * Sets(Signed(x << 8) >> 8) +
              (Sets(codes) >> 8) * Sets(Signed(x) >> 8));
#endif
}

// Adds each word's two sets, times the two 16-bit factors. With VNNI there are neither.
INLINE Ints widen_sets(Bits sums, Bits factors) {
  return kHasVnni ? Ints(sums) : Int16Dot::add(Ints{}, factors, Ints(sums));
}

// 32 inputs of a panel: the scales of both its strips, and the product with some rows.
template <Coding C>
struct CodedBlock {
  using D = CodedDot<C.is_wide()>;
  static constexpr int kGroups = kCodedInputs / C.group;
  // Sums of up to 4 bits fit as they are. What the centre leaves of the zero joins the base.
  static constexpr int kCentre = C.bits == 5 ? 16 : C.zero >= 16 ? C.zero : 0;
  static constexpr bool kHasBase = C.has_minimum || kCentre != C.zero;
  static constexpr bool kByQuad = C.is_wide() || kGroups == 2;
  static constexpr int kRows = kByQuad && !kHasVnni ? 3 : 4;  // whose sums fill the registers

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
      factors[half][i] = (Bits(own) & 0xFFFF) | Bits(own) << 16;
      scales[half][i] = span_scales[half] * floats(own);
      const Floats base = span_minima[half] * floats(strips[half].minimum_of(block * kGroups + i));
      const Floats rest = scales[half][i] * float(kCentre - C.zero);
      bases[half][i] = kCentre == C.zero ? base : C.has_minimum ? base + rest : rest;
    });
  }

  // `x` and `x_scales` are the first row's, and `part` is the half of their line.
  template <int Rows>
  INLINE void add_to(Floats (*out)[2], const Line* x, const GroupScale<D>* x_scales, size_t part,
                     auto codes_of) const {
    constexpr int kSteps = kByQuad ? 4 : kBlockSteps;
    Ints totals[2][Rows][2];
#pragma GCC unroll 2
    for (int run = 0; run < kBlockSteps / kSteps; ++run) {
      Bits sums[Rows][2];
      for_each_sum<Rows>([&](int row, int half) {
        const auto& own = x_scales[row].blocks[part];
        if constexpr (kByQuad) sums[row][half] = kCentre ? broadcast(own.starts + run) : Bits{};
        if constexpr (!kByQuad) sums[row][half] = kCentre ? broadcast(&own.start) : Bits{};
      });
#pragma GCC unroll 8
      for (int step = run * kSteps; step < (run + 1) * kSteps; ++step) {
        const Bits codes[] = {codes_of(0, step), codes_of(1, step)};
        for_each_sum<Rows>([&](int row, int half) {
          const Bits bytes = broadcast(x[row].bytes + part * kCodedInputs + 4 * step);
          sums[row][half] = add_codes(sums[row][half], bytes, codes[half]);
        });
      }
      for_each_sum<Rows>([&](int row, int half) {
        Bits by = kGroups == 2 ? factors[half][run % kGroups] : Bits{} + 0x10001;
        if constexpr (C.is_wide()) by = broadcast(x_scales[row].blocks[part].multiples + run);
        totals[run][row][half] = widen_sets(sums[row][half], by);
      });
    }
    for_each_sum<Rows>([&](int row, int half) {
      const auto& own = x_scales[row].blocks[part];
      const Ints first = totals[0][row][half], second = kByQuad ? totals[1][row][half] : Ints{};
      Floats sum = floats(first + second) * (kGroups == 2 ? span_scales[half] : scales[half][0]);
      if constexpr (kGroups == 2 && kHasVnni) {
        sum = fused(floats(first) * scales[half][0], floats(second), scales[half][1]);
      }
      Floats y = out[row][half];
      if constexpr (kHasBase) {
        y = fused(y, bases[half][0], splat(kGroups == 2 ? own.totals[0] : own.total));
        if constexpr (kGroups == 2) y = fused(y, bases[half][1], splat(own.totals[1]));
      }
      out[row][half] = fused(y, sum, splat(own.scale));
    });
  }

 private:
  INLINE static Floats floats(Ints x) { return __builtin_convertvector(x, Floats); }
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
      const auto unpack = [&](int half, int step) { return strips[half].codes(block, step); };
      if constexpr (OneRow) {
        weights.template add_to<1>(sums, x + line, x_scales + line, part, unpack);
        continue;
      }
      Bits codes[kBlockSteps][2];
      const auto unpacked = [&](int half, int step) {
        return C.bits == 8 ? unpack(half, step) : codes[step][half];
      };
      if constexpr (C.bits < 8) {
        for_each_sum<kBlockSteps>([&](int i, int half) { codes[i][half] = unpack(half, i); });
      }
      const auto add = [&]<int Rows>(size_t row) __attribute__((always_inline)) {
        asm volatile("" : : "r"(codes), "r"(&weights) : "memory");  // leaves the registers free
        const size_t at = line + row;
        weights.template add_to<Rows>(out + row, x + at, x_scales + at, part, unpacked);
      };
      int row = 0;
      for (; row + Block::kRows <= rows; row += Block::kRows) {
        add.template operator()<Block::kRows>(row);
      }
      if (row + 2 <= rows) add.template operator()<2>(row), row += 2;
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
      const uint32_t codes = strip.codes(at / kCodedInputs, at % kCodedInputs / 4)[lane];
      for (int i = 0; i < 4; ++i) *out++ = scale * (int(codes >> 8 * i & 255) - C.zero) + base;
    }
  });
}

}  // namespace
}  // namespace sapwood
