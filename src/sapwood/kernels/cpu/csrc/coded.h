// Matrices of GGUF's block types: their products, and moving them in and out of panels.
//
// A block of codes is unpacked once, and meets the tile's rows a few at a time.
#pragma once

#include "k_quants.h"
#include "scaled_blocks.h"

namespace sapwood {
namespace {

constexpr int kRowsTogether = 4;

// Both hold what a product carries from block to block. For each span, `multiply_strips` calls
//
//   start_block, codes, add_block   for each block, and the last for each few rows
//   end_span                        once, for all rows
//
// and `finish` at the end.
template <Coding C>
using CodedProduct = std::conditional_t<C.is_k_quant(), KQuantProduct<C>, ScaledProduct<C>>;

// Each half of a panel is a strip for each span. The halves lie in the two halves of the matrix,
// since a core reads two long streams faster than one.
struct CodedPanel {
  uint8_t* first;
  size_t gap;  // to the second half

  template <Coding C>
  uint8_t* strip(size_t span, int half) const {
    return first + span * CodedStrip<C>::kBytes + half * gap;
  }
};

// A tile times a panel. One row keeps its sums and the codes in registers, and gets the same bits.
template <Coding C, bool OneRow, class D>
[[gnu::noinline]] void multiply_strips(int rows, Floats (*out)[2], const Line* x,
                                       const GroupScale<D>* x_scales, CodedPanel panel, int inputs,
                                       Prefetch prefetch) {
  using Product = CodedProduct<C>;
  constexpr unsigned kBlocks = C.span / Product::kInputs, kSteps = Product::kInputs / 4;
  if (OneRow) rows = 1;
  Floats own[1][2], (*const sums)[2] = OneRow ? own : out;
  for (int row = 0; row < rows; ++row) sums[row][0] = sums[row][1] = Floats{};
  Product product(rows);
  const auto scales_at = [&](size_t input) { return x_scales + input / D::kGroup * D::kTileRows; };
  const auto* fetched = static_cast<const std::byte*>(prefetch.address);
  for (size_t span = 0; span < unsigned(inputs) / C.span; ++span) {
    const CodedStrip<C> strips[] = {{panel.strip<C>(span, 0)}, {panel.strip<C>(span, 1)}};
#pragma GCC unroll 1
    for (unsigned block = 0; block < kBlocks; ++block) {
      constexpr int kBytes = ceil_div(CodedStrip<C>::kBytes, kBlocks);
      for_each_sum<ceil_div(kBytes, kLineBytes)>([&](int i, int half) {
        __builtin_prefetch(fetched + i * prefetch.stride + half * panel.gap, 0, 2);
      });
      fetched += kBytes * unsigned(prefetch.stride) / kLineBytes;
      product.start_block(strips, block);
      const size_t input = span * C.span + block * Product::kInputs;
      const Line* lines = x + input / kLineBytes * D::kTileRows;
      const auto unpack = [&](int step, int half) {
        return Product::codes(strips[half], block, step);
      };
      if constexpr (OneRow) {
        product.template add_block<PlainSums<1>, 1>(sums, 0, lines, scales_at(input), input,
                                                    unpack);
        continue;
      }
      Bytes codes[kSteps][2];
      const auto unpacked = [&](int step, int half) { return codes[step][half]; };
      for_each_sum<kSteps / 2>([&](int i, int half) {
        Bytes first = unpack(2 * i, half), second = unpack(2 * i + 1, half);
        cross_steps(first, second);
        codes[2 * i][half] = first, codes[2 * i + 1][half] = second;
      });
      const auto add = [&]<int Rows>(size_t row) __attribute__((always_inline)) {
        asm volatile("" : : "r"(codes), "r"(&product) : "memory");  // leaves the registers free
        product.template add_block<TileSums<Rows>, Rows>(sums, row, lines + row,
                                                         scales_at(input) + row, input, unpacked);
      };
      int row = 0;
      for (; row + kRowsTogether <= rows; row += kRowsTogether) {
        add.template operator()<kRowsTogether>(row);
      }
      if (row + 2 <= rows) add.template operator()<2>(row), row += 2;
      if (row < rows) add.template operator()<1>(row);
    }
    product.end_span(rows, sums, strips, scales_at(span * C.span));
  }
  product.finish(rows, sums, x_scales);
  if (OneRow) out[0][0] = sums[0][0], out[0][1] = sums[0][1];
}

template <class D>
INLINE void multiply_coded(Format format, int rows, auto... arguments) {
  with_coding(format, [&]<Coding C>() {
    if constexpr (std::is_same_v<D, typename CodedProduct<C>::D>) {
      if (rows == 1) return multiply_strips<C, true>(rows, arguments...);
      multiply_strips<C, false>(rows, arguments...);
    }
  });
}

// Between a row of a file and a column of a panel. What is written must start as zeros.
template <bool Packs>
void transfer_coded(const Matrix& matrix, CodedPanel panel, int column, void* rows, size_t row) {
  with_coding(matrix.format, [&]<Coding C>() {
    const int spans = matrix.inputs / C.span;
    uint8_t* file = static_cast<uint8_t*>(rows) + row * spans * C.file_bytes;
    for (int i = 0; i < spans; ++i, file += C.file_bytes) {
      uint8_t* strip = panel.strip<C>(i, column / kLanes);
      CodedSpan<C> span;
      if constexpr (Packs) {
        span.template in_file<true>(file), span.template reorder<true>();
        span.template in_strip<false>(strip, column % kLanes);
      } else {
        span.template in_strip<true>(strip, column % kLanes), span.template reorder<false>();
        span.template in_file<false>(file);
      }
    }
  });
}

// The numbers that a column stands for.
inline void read_coded(const Matrix& matrix, CodedPanel panel, int column, float* out) {
  with_coding(matrix.format, [&]<Coding C>() {
    const int lane = column % kLanes;
    for (int i = 0; i < matrix.inputs / C.span; ++i) {
      const CodedStrip<C> strip{panel.strip<C>(i, column / kLanes)};
      CodedSpan<C> span;
      for (int step = 0; step < C.span / 4; ++step) {
        span.steps[step] = Bits(strip.codes(step / kBlockSteps, step % kBlockSteps))[lane];
      }
      span.template reorder<false>();
      const auto* code = reinterpret_cast<const uint8_t*>(span.steps);
      for (int group = 0; group < C.span / C.group; ++group) {
        const float scale = strip.scale()[lane] * strip.scale_of(group)[lane];
        const float base = strip.minimum()[lane] * strip.minimum_of(group)[lane];
        for (const uint8_t* end = code + C.group; code < end; ++code) {
          *out++ = scale * (C.is_signed() ? int8_t(*code) : *code - C.zero) + base;
        }
      }
    }
  });
}

}  // namespace
}  // namespace sapwood
