// Products with weights whose scales change along a row: int4, fp8, and int8 in groups.
//
// Such weights cost as much to unpack as to use. So eight steps of them, a block, are unpacked into
// registers, and then meet each of the tile's rows in turn, while the sums stay in memory:
//
//   unpack(w, half, out)   a block's weights, for one of the panel's two vectors
//   dot(x, weights)        their product with a block of one row's activations
//   value(w, in, out)      one weight of a panel, before its zero point and scale
#pragma once

#include "groups.h"

namespace sapwood {
namespace {

constexpr int kBlockSteps = 8;
constexpr int kLineBlocks = kLineSteps / kBlockSteps;
// How far ahead to ask for scales, which lie apart from the weights.
constexpr int kAheadGroups = 8;

template <class W, class In, int Group>
struct BlockDot : Dot<W, In, Floats, Group> {
  static constexpr Scales kScales = Scales::by_group;
  static constexpr int kTileRows = 12;
  static constexpr int kBlockInputs = kBlockSteps * 4 / sizeof(In);

  // A group of integers keeps its zero point in the low byte of its float32 scale.
  INLINE static Floats scale_of(Bits words) { return Floats(words & ~0xFFu); }
  INLINE static Floats zero_of(Bits words) { return floats_of(Ints(words << 24) >> 24); }
};

template <class D>
concept BlockOfIntegers = D::kScales == Scales::by_group && D::kGroup > 0;

// Some steps of one row. A set holds 16 products of 15 x 127, or 8 of 24 x 127.
template <class Sum, class W, int Steps>
INLINE Sum dot_steps(const std::byte* x, const W (&w)[Steps]) {
  Sum sum{};
#pragma GCC unroll 8
  for (int step = 0; step < Steps; ++step) sum = add_step(sum, x, step, w[step]);
  return sum;
}

// Weights from 0 to 15, against activations of 8 bits. A byte holds two neighbouring inputs, so a
// step takes the even ones of eight, and the next the odd ones.
struct Int4Dot : BlockDot<uint8_t, int8_t, 64> {
  using Step = Bytes;
  static constexpr int kInputsEach = 2;

  static float value(const uint8_t* w, int input, int output) {
    return w[place(input / 2, output)] >> input % 2 * 4 & 15;
  }
  INLINE static void unpack(const uint8_t* w, int half, Step (&out)[kBlockSteps]) {
#pragma GCC unroll 4
    for (int i = 0; i < kBlockSteps / 2; ++i) {
      const Bytes pairs = load<Bytes>(w + i * kStepWeights + half * sizeof(Bytes));
      out[2 * i] = pairs & 15, out[2 * i + 1] = bits_of(pairs, 4, 4);
    }
  }
  INLINE static Floats dot(const std::byte* x, const Step (&w)[kBlockSteps]) {
    return floats_of(widen_sums(dot_steps<ByteSum>(x, w), kOnce));
  }
};

// Int8 weights with groups or zero points, against activations of 16 bits.
struct GroupedInt8Dot : BlockDot<int8_t, int16_t, 32> {
  using Step = Words;

  static float value(const int8_t* w, int input, int output) { return w[place(input, output)]; }
  INLINE static void unpack(const int8_t* w, int half, Step (&out)[kBlockSteps]) {
#pragma GCC unroll 8
    for (int i = 0; i < kBlockSteps; ++i) out[i] = Int16Dot::load(w + i * kStepWeights, half);
  }
  INLINE static Floats dot(const std::byte* x, const Step (&w)[kBlockSteps]) {
    return floats_of(dot_steps<Ints>(x, w));
  }
};

// E4M3 weights against float32 activations. Each vector's block lies together, so that two steps
// are widened at once.
struct Fp8Dot : BlockDot<E4M3, float, 0> {
  using Step = Floats;

  static constexpr int place(int input, int output) {
    const int block = input / kBlockSteps * 2 + output / kLanes;
    return (block * kBlockSteps + input % kBlockSteps) * kLanes + output % kLanes;
  }
  INLINE static Floats scale_of(Bits words) { return Floats(words) * kWidenedUnit<E4M3>; }
  INLINE static Floats zero_of(Bits) { return Floats{}; }

  static float value(const E4M3* w, int input, int output) {
    const E4M3 bytes[2 * kLanes] = {w[place(input, output)]};
    Half halves[2 * kLanes];
    widen(bytes, halves);
    return load_floats(halves)[0];
  }
  INLINE static void unpack(const E4M3* w, int half, Step (&out)[kBlockSteps]) {
#pragma GCC unroll 4
    for (int i = 0; i < kBlockSteps; i += 2) {
      Half halves[2 * kLanes];
      widen(w + (half * kBlockSteps + i) * kLanes, halves);
      out[i] = load_floats(halves), out[i + 1] = load_floats(halves + kLanes);
    }
  }
  INLINE static Floats dot(const std::byte* x, const Step (&w)[kBlockSteps]) {
    return dot_steps<Floats>(x, w);
  }
};

// One line of a row. Each block has a scale of its own.
template <BlockOfIntegers D>
struct GroupScale<D> {
  float scales[kLineBlocks];
  float totals[kLineBlocks];  // of the activations as rounded, which the zero points multiply
};

// Bytes 0 1 2 3 4 5 6 7 become 0 2 4 6 1 3 5 7.
INLINE uint64_t evens_first(uint64_t bytes) {
  uint64_t moved = (bytes ^ bytes >> 8) & 0x0000FF000000FF00;
  bytes ^= moved ^ moved << 8;
  moved = (bytes ^ bytes >> 16) & 0x00000000FFFF0000;
  return bytes ^ moved ^ moved << 16;
}

template <BlockOfIntegers D>
void round_group(const Floats* x, int, Line* row, GroupScale<D>& line) {
  using Input = D::Input;
  constexpr int kLimit = std::numeric_limits<Input>::max(), kSize = D::kBlockInputs;
  for (int block = 0; block < kLineBlocks; ++block, x += kSize / kLanes) {
    const float scale = scale_for(kSize, kLimit, [&](int i) { return x[i / kLanes]; });
    Bits total{};
    for (int i = 0; i < kSize; i += kQuadInputs) {
      total += round_inputs(x + i / kLanes, scale, input_at<D>(row, block * kSize + i));
    }
    line.scales[block] = scale, line.totals[block] = scale * int32_t(sum_of(total));
  }
  for (int i = 0; D::kInputsEach == 2 && i < kLineBytes; i += 8) {
    store(row->bytes + i, evens_first(load<uint64_t>(row->bytes + i)));
  }
}

// A tile times a panel. `words` holds a panel's width of scales for each `group` inputs.
template <class D>
[[gnu::noinline]] void multiply_blocks(int rows, Floats (*out)[2], const Line* x,
                                       const GroupScale<D>* x_scales, const typename D::Weight* w,
                                       const uint32_t* words, int inputs, int group,
                                       Prefetch prefetch) {
  constexpr int kBlockWeights = D::kBlockInputs / D::kInputsEach * kPanelWidth;
  for (int row = 0; row < rows; ++row) out[row][0] = out[row][1] = Floats{};
  for (int first = 0; first < inputs; first += group, words += kPanelWidth) {
    __builtin_prefetch(words + kAheadGroups * kPanelWidth);
    Floats scales[2], zeros[2];
    for (int half = 0; half < 2; ++half) {
      const Bits own = load<Bits>(words + half * kLanes);
      scales[half] = D::scale_of(own), zeros[half] = D::zero_of(own);
    }
    const unsigned end = min(first + group, inputs) / D::kBlockInputs;
    for (unsigned block = first / D::kBlockInputs; block < end; ++block, w += kBlockWeights) {
      for (int i = 0; i < kBlockWeights / kLineBytes; ++i) prefetch.next();
      const size_t line = block / kLineBlocks * D::kTileRows, part = block % kLineBlocks;
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        typename D::Step weights[kBlockSteps];
        D::unpack(w, half, weights);
        int row = 0;
        do {
          Floats sum = D::dot(x[line + row].bytes + part * 4 * kBlockSteps, weights);
          if constexpr (D::kGroup) {
            const GroupScale<D>& own = x_scales[line + row];
            sum = sum * own.scales[part] - zeros[half] * own.totals[part];
          }
          out[row][half] += sum * scales[half];
        } while (++row < rows);
      }
    }
  }
}

}  // namespace
}  // namespace sapwood
