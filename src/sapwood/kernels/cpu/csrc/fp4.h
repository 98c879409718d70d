// Products with 4-bit floats. Twice such a number is whole, so they meet activations of 8 bits.
//
// A column's words are its factor, and then its scales, four to a word, as fp4.py has them.
#pragma once

#include "blocks.h"

namespace sapwood {
namespace {

struct Fp4Dot : Dot<uint8_t, int8_t, Floats, 64> {
  static constexpr Scales kScales = Scales::by_byte;
  static constexpr int kTileRows = 12;
  static constexpr int kInputsEach = 2;  // in the order of `Int4Dot`
  static constexpr int kSteps = 4, kBlockInputs = 16;
  static constexpr int kOffset = 12;  // the instructions want one side unsigned

  // Each byte's four bits from `first` on -> twice the number that they stand for, plus `kOffset`.
  INLINE static Bytes widen(Bytes codes, int first) {
    static constexpr uint8_t kNumbers[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};
    return look_up(kNumbers, bits_of(codes, first, 4));
  }

  // Half of that group's scale, without the factor.
  INLINE static Floats scale_of(Bits words, unsigned group) {
    return Floats(((words >> group % 4 * 8 & 255) << 20) + ((127 - 31 - 1) << 23));
  }

  static float value(const uint8_t* w, const uint32_t* words, int group, int input, int output) {
    const int number = widen(Bytes{} + w[place(input / 2, output)], input % 2 * 4)[0] - kOffset;
    const Floats scale = scale_of(broadcast(words + (1 + group / 4) * kPanelWidth + output), group);
    return number * scale[0] * load<float>(words + output);
  }
};

template <>
struct GroupScale<Fp4Dot> {
  static constexpr int kBlocks = Fp4Dot::kGroup / Fp4Dot::kBlockInputs;
  float scales[kBlocks];
  int32_t offsets[kBlocks];
};

inline void round_group(const Floats* x, int, Line* row, GroupScale<Fp4Dot>& line) {
  constexpr int kSize = Fp4Dot::kBlockInputs;
  for (int block = 0; block < GroupScale<Fp4Dot>::kBlocks; ++block, x += kSize / kLanes) {
    const float scale = scale_for(kSize, 127, [&](int i) { return x[i / kLanes]; });
    const Bits total = round_quad(x, splat(1 / scale), row->bytes + block * kSize);
    line.scales[block] = scale, line.offsets[block] = -Fp4Dot::kOffset * sum_of(total);
  }
  for (int i = 0; i < kLineBytes; i += 8) {
    store(row->bytes + i, evens_first(load<uint64_t>(row->bytes + i)));
  }
}

// A tile times a panel, as `multiply_blocks`.
[[gnu::noinline]] void multiply_fp4(int rows, Floats (*out)[2], const Line* x,
                                    const GroupScale<Fp4Dot>* x_scales, const uint8_t* w,
                                    const uint32_t* words, int inputs, int group_size,
                                    Prefetch prefetch) {
  using D = Fp4Dot;
  constexpr int kBlockWeights = D::kBlockInputs / 2 * kPanelWidth;
  constexpr int kBlocks = GroupScale<D>::kBlocks;
  const unsigned blocks_each = group_size / D::kBlockInputs, blocks = inputs / D::kBlockInputs;
  for (int row = 0; row < rows; ++row) out[row][0] = out[row][1] = Floats{};
  for (unsigned block = 0, group = 0; block < blocks; ++group) {
    const uint32_t* own = words + (1 + group / 4) * kPanelWidth;
    __builtin_prefetch(own + kAheadGroups * kPanelWidth);
    const Floats scales[] = {D::scale_of(load<Bits>(own), group),
                             D::scale_of(load<Bits>(own + kLanes), group)};
    for (const unsigned end = block + blocks_each; block < end; ++block, w += kBlockWeights) {
      for (int i = 0; i < kBlockWeights / kLineBytes; ++i) prefetch.next();
      const size_t line = block / kBlocks * D::kTileRows, part = block % kBlocks;
      Bytes weights[2][D::kSteps];
      for_each_sum<D::kSteps / 2>([&](int i, int half) {
        const Bytes pairs = load<Bytes>(w + i * D::kStepWeights + half * sizeof(Bytes));
        weights[half][2 * i] = D::widen(pairs, 0), weights[half][2 * i + 1] = D::widen(pairs, 4);
      });
      int row = 0;
      do {
        const GroupScale<D>& x_scale = x_scales[line + row];
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          const std::byte* inputs = x[line + row].bytes + part * D::kBlockInputs;
          const Ints sum = widen_sums(dot_steps<ByteSum>(inputs, weights[half]), kOnce);
          out[row][half] +=
              floats_of(sum + x_scale.offsets[part]) * (scales[half] * x_scale.scales[part]);
        }
      } while (++row < rows);
    }
  }
  for (int i = 0; i < 2 * rows; ++i) out[i / 2][i % 2] *= load<Floats>(words + i % 2 * kLanes);
}

}  // namespace
}  // namespace sapwood
