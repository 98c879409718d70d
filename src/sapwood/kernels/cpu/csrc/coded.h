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

constexpr int kQuadVectors = 16 / kLanes;

// Each lane's neighbour in its set.
INLINE auto partners_of(auto x) {
  const auto pairs = Vector<uint64_t, kLanes / 2>(x);
#if SAPWOOD_VECTOR_BITS == 256
  return decltype(x)(_mm256_permute_ps(Floats(pairs), 0b10'11'00'01));
#else
  return decltype(x)(pairs << 32 | pairs >> 32);
#endif
}

// Gives each lane the combination of its set's, which are lanes 0 and 1, or 2 and 3, of every 4.
template <class V>
INLINE V over_sets(V x, auto combine) {
  x = combine(x, partners_of(x));
#if SAPWOOD_VECTOR_BITS == 256
  x = combine(x, V(_mm256_permute2f128_ps(Floats(x), Floats(x), 1)));
#endif
  return x;
}

// Rounds a quad. Returns the sum of each lane's set or, with VNNI, of all.
INLINE Bits round_quad(const Floats* x, Floats factors, std::byte* to) {
  Ints rounded[kQuadVectors];
  Bits sums{};  // unsigned, since what NaN became may be any number
  for (int i = 0; i < kQuadVectors; ++i) sums += Bits(rounded[i] = nearest(x[i] * factors));
#if SAPWOOD_VECTOR_BITS == 256
  const __m256i pairs = _mm256_packs_epi32(__m256i(rounded[0]), __m256i(rounded[1]));
  const __m256i words = _mm256_permute4x64_epi64(pairs, 0b11'01'10'00);
  store(to, _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#else
  for (int i = 0; i < kQuadVectors; ++i) {
    store(to + i * kLanes, __builtin_convertvector(rounded[i], Vector<int8_t>));
  }
#endif
  return kHasVnni ? Bits{} + sum_of(sums) : over_sets(sums, [](Bits a, Bits b) { return a + b; });
}

// The two sets' numbers as one word.
INLINE uint32_t word_of(Bits sets) { return (sets[0] & 0xFFFF) | sets[2] << 16; }

// A word of the sums that `add_codes` starts from.
INLINE uint32_t start_of(Bits sums, uint32_t centre) {
  return kHasVnni ? sums[0] * -centre : word_of(sums * -centre);
}

template <bool Wide>
INLINE void round_block(const Floats* x, std::byte* to, CodedInputs<Wide>& out) {
  Floats factors[2];
  if constexpr (Wide && !kHasVnni) {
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
      total = over_sets(total, [](Floats a, Floats b) { return a + b; });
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
    sums[quad] = round_quad(x + quad * kQuadVectors, factors[quad], to + 16 * quad);
    out.starts[quad] = start_of(sums[quad], Wide ? 128 : 32);
    if constexpr (!Wide) {
      out.totals[quad] = out.scale * int32_t(sums[quad][0] + (kHasVnni ? 0 : sums[quad][2]));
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
