// Scalar stand-ins for the AVX-512 and AMX instructions that the kernels name, written from
// Intel's descriptions of them. The compiler splits all other 512-bit arithmetic into AVX2.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define SAPWOOD_EMULATED
#define SAPWOOD_CPU_HAS(feature) true

namespace emulated {

template <class T, class V>
T lane(const V& v, int index) {
  T value;
  std::memcpy(&value, reinterpret_cast<const char*>(&v) + index * sizeof(T), sizeof(T));
  return value;
}

inline float bfloat(const auto& v, int index) {
  return std::bit_cast<float>(uint32_t{lane<uint16_t>(v, index)} << 16);
}

[[gnu::noinline]] inline __m512 cvtph_ps(const __m256i& halves) {
  __m512 out;
  for (int i = 0; i < 16; ++i) out[i] = _cvtsh_ss(lane<uint16_t>(halves, i));
  return out;
}

[[gnu::noinline]] inline __m256i cvtps_ph(const __m512& floats) {
  uint16_t out[16];
  for (int i = 0; i < 16; ++i) out[i] = _cvtss_sh(floats[i], _MM_FROUND_TO_NEAREST_INT);
  return std::bit_cast<__m256i>(out);
}

[[gnu::noinline]] inline __m512i cvtepu8_epi32(const __m128i& bytes) {
  int32_t out[16];
  for (int i = 0; i < 16; ++i) out[i] = lane<uint8_t>(bytes, i);
  return std::bit_cast<__m512i>(out);
}

[[gnu::noinline]] inline __m512i cvtepi8_epi16(const __m256i& bytes) {
  int16_t out[32];
  for (int i = 0; i < 32; ++i) out[i] = lane<int8_t>(bytes, i);
  return std::bit_cast<__m512i>(out);
}

[[gnu::noinline]] inline __m512i shuffle_epi8(const __m512i& table, const __m512i& places) {
  uint8_t out[64];
  for (int i = 0; i < 64; ++i) {
    const int place = lane<int8_t>(places, i);
    out[i] = place < 0 ? 0 : lane<uint8_t>(table, i / 16 * 16 + place % 16);
  }
  return std::bit_cast<__m512i>(out);
}

template <class A, class B>
[[gnu::noinline]] __m512i dot(const __m512i& sums, const __m512i& a, const __m512i& b) {
  constexpr int kDepth = 4 / sizeof(A);
  uint32_t out[16];
  std::memcpy(out, &sums, sizeof out);
  for (int i = 0; i < 16 * kDepth; ++i) out[i / kDepth] += lane<A>(a, i) * lane<B>(b, i);
  return std::bit_cast<__m512i>(out);
}

[[gnu::noinline]] inline __m512 shuffle_f32x4(const __m512& a, const __m512& b, int places) {
  __m512 out;
  for (int i = 0; i < 16; ++i) out[i] = (i < 8 ? a : b)[(places >> i / 4 * 2 & 3) * 4 + i % 4];
  return out;
}

// These are AVX2's own, on each half.
template <bool OfBytes>
[[gnu::noinline]] __m512i multiply_pairs(const __m512i& a, const __m512i& b) {
  __m256i out[2];
  for (int i = 0; i < 2; ++i) {
    const auto left = lane<__m256i>(a, i), right = lane<__m256i>(b, i);
    out[i] = OfBytes ? _mm256_maddubs_epi16(left, right) : _mm256_madd_epi16(left, right);
  }
  return std::bit_cast<__m512i>(out);
}

[[gnu::noinline]] inline __m512 dpbf16_ps(__m512 sums, const __m512bh& a, const __m512bh& b) {
  for (int i = 31; i >= 0; --i) sums[i / 2] += bfloat(a, i) * bfloat(b, i);
  return sums;
}

// The matrix registers, in the one shape that these stand-ins know: 16 rows of 64 bytes.
inline thread_local uint8_t config[64];
inline thread_local float registers[8][16][16];

inline auto& tile(int index) {
  const bool is_full = lane<uint16_t>(config, 8 + index) == 64 && config[48 + index] == 16;
  if (config[0] != 1 || !is_full) std::abort();
  return registers[index];
}

inline void tile_load(int index, const void* from, int stride) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(tile(index)[row], static_cast<const char*>(from) + row * stride, 64);
  }
}

inline void tile_store(int index, void* to, int stride) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, tile(index)[row], 64);
  }
}

inline void tile_dpbf16(int sums, int left, int right) {
  auto &c = tile(sums), &a = tile(left), &b = tile(right);
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 32; ++k) {
      for (int n = 0; n < 16; ++n) c[m][n] += bfloat(a[m], k) * bfloat(b[k / 2], 2 * n + k % 2);
    }
  }
}

inline void tile_dpbsud(int sums, int left, int right) {
  auto &c = tile(sums), &a = tile(left), &b = tile(right);
  for (int m = 0; m < 16; ++m) {
    int32_t row[16];
    std::memcpy(row, c[m], sizeof row);
    for (int k = 0; k < 64; ++k) {
      const int x = lane<int8_t>(a[m], k);
      const auto* weights = reinterpret_cast<const uint8_t*>(b[k / 4]) + k % 4;
      for (int n = 0; n < 16; ++n) row[n] += x * weights[4 * n];
    }
    std::memcpy(c[m], row, sizeof row);
  }
}

}  // namespace emulated

#undef _mm512_cvtps_ph
#undef _mm512_shuffle_f32x4
#undef _tile_loadconfig
#undef _tile_storeconfig
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#undef _tile_dpbsud
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph(floats, rounding) emulated::cvtps_ph(floats)
#define _mm512_cvtepi8_epi16 emulated::cvtepi8_epi16
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_shuffle_epi8 emulated::shuffle_epi8
#define _mm512_shuffle_f32x4 emulated::shuffle_f32x4
#define _mm512_maddubs_epi16 emulated::multiply_pairs<true>
#define _mm512_madd_epi16 emulated::multiply_pairs<false>
#define _mm512_dpwssd_epi32 emulated::dot<int16_t, int16_t>
#define _mm512_dpbusd_epi32 emulated::dot<uint8_t, int8_t>
#define _mm512_dpbf16_ps emulated::dpbf16_ps
#define _tile_loadconfig(from) std::memcpy(emulated::config, from, 64)
#define _tile_storeconfig(to) std::memcpy(static_cast<void*>(to), emulated::config, 64)
#define _tile_zero(index) std::memset(emulated::tile(index), 0, 1024)
#define _tile_loadd emulated::tile_load
#define _tile_stored emulated::tile_store
#define _tile_dpbf16ps emulated::tile_dpbf16
#define _tile_dpbsud emulated::tile_dpbsud
