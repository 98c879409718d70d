// GGUF's block types, and the one layout in which all of them are kept.
//
// A *span* is a block of the file: 32 or 256 of a row's inputs. Its weights stand for
//
//   scale x group's scale x (code - zero) - minimum x group's minimum
//
// A *strip* holds a span of one vector's worth of outputs, with the outputs side by side:
//
//   | scale | minimum | each group's scale and minimum | the codes of each 32 inputs |
//
// Codes lie in planes of 8, 4, 2 or 1 bits, such that a shift and a mask give a step's four bytes.
// Both layouts are described once, as fields, which serve for reading and for writing.
#pragma once

#include "blocks.h"

namespace sapwood {
namespace {

constexpr int kCodedInputs = 32;  // whose codes lie together
constexpr int kSpanInputs = 256;  // of the types that have groups

// Where sums are in sets, a K-quant's groups go two by two, and take turns to give a step two
// bytes. So each has a set to itself. This copies bytes into that order, or back.
template <int Group, int Count, bool Forward>
INLINE void interleave(const void* from, void* to) {
  uint16_t given[Count / 2], moved[Count / 2];
  std::memcpy(given, from, Count);
  for (int first = 0; first < Count / 2; first += Group) {
    for (int i = 0; i < Group / 2; ++i) {
#pragma GCC unroll 2
      for (int second = 0; second < 2; ++second) {
        const int apart = first + second * Group / 2 + i, mixed = first + 2 * i + second;
        moved[Forward ? mixed : apart] = given[Forward ? apart : mixed];
      }
    }
  }
  std::memcpy(to, kSumsInSets ? moved : given, Count);
}

enum class Table { none, nonlinear, fp4 };  // in which a code is looked up

struct Coding {
  Format format;
  int file_bytes, bits, zero;
  bool has_minimum = false;
  int span = 32, group = 32;
  int scale_zero = 0;  // by how much a group's scale is stored too high
  Table table = Table::none;

  constexpr int groups() const { return span > 32 ? span / group : 0; }
  constexpr int scale_bytes() const { return table == Table::fp4 ? 1 : 2; }   // an exponent alone
  constexpr bool shares_bytes() const { return has_minimum && group == 16; }  // 4 bits each
  constexpr int group_bytes() const { return 1 + (has_minimum && !shares_bytes()); }
  // Offsets in a strip, for each of its outputs.
  constexpr int groups_at() const { return scale_bytes() + 2 * has_minimum; }
  constexpr int codes_at() const { return groups_at() + groups() * group_bytes(); }
  constexpr int bytes() const { return codes_at() + span * bits / 8; }
  constexpr int low_bits() const { return std::bit_floor(unsigned(bits)); }
  constexpr bool is_wide() const { return bits == 8 || table == Table::nonlinear; }
  constexpr bool is_k_quant() const { return groups() && !is_wide(); }
  constexpr bool is_signed() const { return is_wide() && kSignedBytes; }  // in a strip
};

// A table's entries are stored `zero` too high, and so are 8-bit codes, unless they are signed.
constexpr Coding kCodings[] = {
    {Format::q4_0, 18, 4, 8},
    {Format::q4_1, 20, 4, 0, true},
    {Format::q5_0, 22, 5, 16},
    {Format::q5_1, 24, 5, 0, true},
    {Format::q2_k, 84, 2, 0, true, 256, 16},
    {Format::q3_k, 110, 3, 4, false, 256, 16, 32},
    {Format::q4_k, 144, 4, 0, true, 256},
    {Format::q5_k, 176, 5, 0, true, 256},
    {Format::q6_k, 210, 6, 32, false, 256, 16, 128},
    {Format::mxfp4, 17, 4, 16, false, 32, 32, 0, Table::fp4},
    {Format::q8_0, 34, 8, 128},
    {Format::iq4_nl, 18, 4, 128, false, 32, 32, 0, Table::nonlinear},
    {Format::iq4_xs, 136, 4, 128, false, 256, 32, 32, Table::nonlinear},
};

constexpr uint8_t wide_code(int number) { return kSignedBytes ? number : number + 128; }
constexpr uint8_t kTables[][16] = {
    {},
    {wide_code(-127), wide_code(-104), wide_code(-83), wide_code(-65), wide_code(-49),
     wide_code(-35), wide_code(-22), wide_code(-10), wide_code(1), wide_code(13), wide_code(25),
     wide_code(38), wide_code(53), wide_code(69), wide_code(89), wide_code(113)},
    {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4},  // twice each number
};

constexpr Coding coding_of(Format format) {
  return kCodings[int(format) - int(kCodings[0].format)];
}

// Calls `use.operator()<coding>()`.
template <size_t Index = 0>
INLINE void with_coding(Format format, auto use) {
  constexpr Coding kCoding = kCodings[Index];
  if (format == kCoding.format) return use.template operator()<kCoding>();
  if constexpr (Index + 1 < std::size(kCodings)) with_coding<Index + 1>(format, use);
}

// One output's span, as the bits that both layouts hold.
template <Coding C>
struct CodedSpan {
  uint32_t scale = 0, minimum = 0, scales[16] = {}, minima[16] = {};
  uint32_t steps[C.span / 4] = {};  // a code in each byte

  // In a file. Bytes that are written must start as zeros, here and below.
  template <bool Reads>
  INLINE void in_file(uint8_t* at) {
    using enum Format;
    constexpr Format kFormat = C.format;
    constexpr int kScaleAt = kFormat == q2_k ? 80 : C.group == 16 ? C.file_bytes - 2 : 0;
    field<Reads, C.scale_bytes()>(scale, at + kScaleAt);
    if (C.has_minimum) field<Reads, 2>(minimum, at + kScaleAt + 2);
    constexpr int kGroups = C.groups();  // with a call in its condition, -O1 drops the pragma
#pragma GCC unroll 16
    for (int g = 0; g < kGroups; ++g) {
      if (kFormat == q2_k) {
        field<Reads, 1>(scales[g], at + g, 0, 4), field<Reads, 1>(minima[g], at + g, 4, 4);
      } else if (kFormat == q3_k) {
        field<Reads, 1>(scales[g], at + 96 + g % 8, g / 8 * 4, 4);
        field<Reads, 1>(scales[g], at + 104 + g % 4, g / 4 * 2, 2, 4);
      } else if (kFormat == q6_k) {
        signed_field<Reads, 1>(scales[g], at + 192 + g);
      } else if (kFormat == iq4_xs) {
        field<Reads, 1>(scales[g], at + 4 + g / 2, g % 2 * 4, 4);
        field<Reads, 1>(scales[g], at + 2 + g / 4, g % 4 * 2, 2, 4);
      } else if (g < 4) {
        field<Reads, 1>(scales[g], at + 4 + g, 0, 6), field<Reads, 1>(minima[g], at + 8 + g, 0, 6);
      } else {
        field<Reads, 1>(scales[g], at + 8 + g, 0, 4), field<Reads, 1>(scales[g], at + g, 6, 2, 4);
        field<Reads, 1>(minima[g], at + 8 + g, 4, 4);
        field<Reads, 1>(minima[g], at + 4 + g, 6, 2, 4);
      }
    }
    for (int b = 0; b < C.span / kCodedInputs; ++b) {
#pragma GCC unroll 8
      for (int s = 0; s < kBlockSteps; ++s) {
        uint32_t& step = steps[b * kBlockSteps + s];
        if (kFormat == q8_0) {
          signed_field<Reads, 4>(step, at + 2 + 4 * s);
        } else if (kFormat == q2_k || kFormat == q3_k) {
          field<Reads, 4>(step, at + 16 * (C.bits - 1) + b / 4 * 32 + 4 * s, b % 4 * 2, 2);
          if (C.bits == 3) field<Reads, 4>(step, at + 4 * s, b, 1, 2);
        } else if (kFormat == q4_k || kFormat == q5_k) {
          field<Reads, 4>(step, at + C.file_bytes - 128 + b / 2 * 32 + 4 * s, b % 2 * 4, 4);
          if (C.bits == 5) field<Reads, 4>(step, at + 16 + 4 * s, b, 1, 4);
        } else if (kFormat == q6_k) {
          field<Reads, 4>(step, at + b / 4 * 64 + b % 2 * 32 + 4 * s, b / 2 % 2 * 4, 4);
          field<Reads, 4>(step, at + 128 + b / 4 * 32 + 4 * s, b % 4 * 2, 2, 4);
        } else {
          field<Reads, 4>(step, at + C.file_bytes - C.span / 2 + 16 * b + s % 4 * 4, s / 4 * 4, 4);
          if (C.bits == 5) fifth_bits<Reads>(step, at + C.file_bytes - 20 + s / 2, s % 2 * 4);
        }
      }
    }
  }

  // From the file's order of codes to a strip's, or back.
  template <bool Forward>
  INLINE void reorder() {
    if constexpr (C.is_k_quant()) interleave<C.group, C.span, Forward>(steps, steps);
  }

  template <bool Reads>
  INLINE void in_strip(uint8_t* at, int lane) {
    field<Reads, C.scale_bytes()>(scale, at + lane * C.scale_bytes());
    if (C.has_minimum) field<Reads, 2>(minimum, at + 2 * (kLanes + lane));
    for (int g = 0; g < C.groups(); ++g) {
      uint8_t* own = at + (C.groups_at() + g * C.group_bytes()) * kLanes + lane;
      field<Reads, 1>(scales[g], own, 0, C.shares_bytes() ? 4 : 8);
      if (C.shares_bytes()) field<Reads, 1>(minima[g], own, 4, 4);
      if (C.group_bytes() == 2) field<Reads, 1>(minima[g], own + kLanes);
    }
    constexpr int kLow = C.low_bits(), kHigh = C.bits - kLow;
    at += C.codes_at() * kLanes + 4 * lane;
    for (int b = 0; b < C.span / kCodedInputs; ++b, at += C.bits * sizeof(Bits)) {
#pragma GCC unroll 8
      for (int s = 0; s < kBlockSteps; ++s) {
        uint32_t& step = steps[b * kBlockSteps + s];
        uint8_t* low = at + s * kLow / 8 * sizeof(Bits);
        constexpr bool kSigned = kLow == 8 && C.is_signed();
        kSigned ? signed_field<Reads, 4>(step, low)
                : field<Reads, 4>(step, low, s * kLow % 8, kLow);
        if (!kHigh) continue;
        uint8_t* high = at + (kLow + s * kHigh / 8) * sizeof(Bits);
        field<Reads, 4>(step, high, s * kHigh % 8, kHigh, kLow);
      }
    }
  }

 private:
  // In each of so many bytes, `width` bits from `shift` on are those of `value` from `first` on.
  template <bool Reads, int Size>
  INLINE static void field(uint32_t& value, uint8_t* at, int shift = 0, int width = 8,
                           int first = 0) {
    const uint32_t mask = ((1u << width) - 1) * 0x01010101u;
    uint32_t word = 0;
    std::memcpy(&word, at, Size);
    if (Reads) value |= (word >> shift & mask) << first;
    if (!Reads) word |= (value >> first & mask) << shift, std::memcpy(at, &word, Size);
  }

  // Signed bytes, which `value` holds 128 too high.
  template <bool Reads, int Size>
  INLINE static void signed_field(uint32_t& value, uint8_t* at) {
    constexpr uint32_t kSigns = 0x80808080u >> (32 - 8 * Size);
    uint32_t own = Reads ? 0 : value ^ kSigns;
    field<Reads, Size>(own, at);
    value = own ^ kSigns;
  }

  // Four neighbouring bits of a byte, one for each code of a step. The products move them.
  template <bool Reads>
  INLINE static void fifth_bits(uint32_t& step, uint8_t* at, int shift) {
    if (Reads) step |= ((*at >> shift & 15) * 0x00204081u & 0x01010101u) << 4;
    if (!Reads) *at |= ((step >> 4 & 0x01010101u) * 0x01020408u >> 24 & 15) << shift;
  }
};

// Reads a strip as vectors. A weight is scale() x scale_of(group) x (code - zero) + base(group).
template <Coding C>
struct CodedStrip {
  static constexpr int kBytes = C.bytes() * kLanes;
  const uint8_t* at;

  INLINE Floats scale() const {
    if (C.scale_bytes() == 1) return Floats(load_lanes(at) << 23) * 0.5f;
    return load_floats(reinterpret_cast<const Half*>(at));
  }
  // Types without groups add theirs, and the others subtract it.
  INLINE Floats minimum() const {
    if (!C.has_minimum) return Floats{};
    const Floats stored = load_floats(reinterpret_cast<const Half*>(at) + kLanes);
    return C.groups() ? -stored : stored;
  }
  INLINE Ints scale_of(int group) const {
    if (!C.groups()) return Ints{} + 1;
    const Ints stored = load_lanes(of_group(group));
    return C.shares_bytes() ? stored & 15 : stored - C.scale_zero;
  }
  INLINE Ints minimum_of(int group) const {
    if (!C.groups() || !C.has_minimum) return Ints{} + 1;
    return C.shares_bytes() ? load_lanes(of_group(group)) >> 4
                            : load_lanes(of_group(group) + kLanes);
  }
  INLINE Bytes codes(int block, int step) const {
    constexpr int kLow = C.low_bits(), kHigh = C.bits - kLow;
    const uint8_t* planes = at + C.codes_at() * kLanes + block * C.bits * sizeof(Bytes);
    const auto plane = [&](int first, int width, int to) {
      const Bytes bytes = load<Bytes>(planes + (first + step * width / 8) * sizeof(Bytes));
      return bits_of(bytes, step * width % 8, width, to);
    };
    const Bytes low = plane(0, kLow, 0);
    if (C.table != Table::none) return look_up(kTables[int(C.table)], low);
    return kHigh ? low | plane(kLow, kHigh, kLow) : low;
  }

 private:
  INLINE const uint8_t* of_group(int group) const {
    return at + (C.groups_at() + group * C.group_bytes()) * kLanes;
  }
};

}  // namespace
}  // namespace sapwood
