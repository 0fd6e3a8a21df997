// A software model of the vector and tile instructions that the kernels use, written
// from their documented behaviour. Built with `-include` of this file, those kernels run on any
// x86-64 processor with AVX2, and AddressSanitizer sees every access that they make.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define _IMMINTRIN_H_INCLUDED
#define MSO_BF16_INSTRUCTIONS_H
#define MSO_FLOAT32_INSTRUCTIONS_H
#define MSO_INT16_INSTRUCTIONS_H
#define MSO_AVX512
#define MSO_BF16
#define flatten noinline  // flattening would triple the time to compile
#define __builtin_cpu_supports(feature) (feature[3] == '5' || __builtin_cpu_supports(feature))

typedef float __m256 __attribute__((vector_size(32), may_alias, aligned(4)));
typedef float __m512 __attribute__((vector_size(64), may_alias, aligned(4)));
typedef std::uint32_t __m512i __attribute__((vector_size(64), may_alias, aligned(4)));
typedef std::uint16_t __m256i __attribute__((vector_size(32), may_alias, aligned(2)));
typedef std::uint16_t Halves __attribute__((vector_size(64)));
typedef int Places __attribute__((vector_size(32)));

template <class Pointer>
Pointer on_a_line(Pointer address) {
  if (reinterpret_cast<std::uintptr_t>(address) % 64) std::abort();
  return address;
}

#define _mm256_storeu_ps(to, value) (*(__m256*)(to) = (value))
#define _mm256_loadu2_m128(high, low) \
  (__m256{(low)[0], (low)[1], (low)[2], (low)[3], (high)[0], (high)[1], (high)[2], (high)[3]})
#define _mm256_unpacklo_ps(a, b) __builtin_shuffle(a, b, Places{0, 8, 1, 9, 4, 12, 5, 13})
#define _mm256_unpackhi_ps(a, b) __builtin_shuffle(a, b, Places{2, 10, 3, 11, 6, 14, 7, 15})

#define _mm512_loadu_ps(from) (*(const __m512*)(from))
#define _mm512_loadu_si512(from) (*(const __m512i*)(from))
#define _mm512_storeu_si512(to, value) (*(__m512i*)(to) = (value))
#define _mm512_load_ps(from) _mm512_loadu_ps(on_a_line(from))
#define _mm512_load_si512(from) _mm512_loadu_si512(on_a_line(from))
#define _mm512_store_ps(to, value) (*(__m512*)on_a_line(to) = (value))
#define _mm512_store_si512(to, value) _mm512_storeu_si512(on_a_line(to), value)
#define _mm512_setzero_ps() (__m512{})
#define _mm512_set1_ps(value) (__m512{} + (value))
#define _mm512_set1_epi32(value) (__m512i{} + std::uint32_t(value))
#define _mm512_set1_epi16(value) ((__m512i)(Halves{} + std::uint16_t(value)))
#define _mm512_setr_epi32(...) (__m512i{__VA_ARGS__})
#define _mm512_add_epi32(a, b) ((a) + (b))
#define _mm512_add_epi16(a, b) ((__m512i)((Halves)(a) + (Halves)(b)))
#define _mm512_mullo_epi32(a, b) ((a) * (b))
#define _mm512_slli_epi32(a, bits) ((a) << (bits))
#define _mm512_fmadd_ps(a, b, c) ((a) * (b) + (c))
#define _mm512_castsi512_ps(a) ((__m512)(a))
#define _mm512_cvtepu16_epi32(a) __builtin_convertvector(a, __m512i)
#define _mm512_permutex2var_epi32(a, index, b) __builtin_shuffle(a, b, index)
#define _mm512_permutex2var_epi16(a, index, b) \
  ((__m512i)__builtin_shuffle((Halves)(a), (Halves)(b), (Halves)(index)))

inline void _mm512_mask_storeu_ps(float* to, std::uint16_t mask, const __m512& value) {
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) to[lane] = value[lane];
  }
}

namespace mso {

inline bool has_avx512_bf16() { return true; }
inline bool has_avx_vnni() { return true; }
inline bool enable_amx() { return true; }

template <class Vector>
void add_product(Vector& sum, float factor, const Vector& by) {
  sum += factor * by;
}

inline __m512i narrow(__m512 low, __m512 high) {
  Halves result;
  for (int lane = 0; lane < 32; ++lane) {
    const std::uint32_t bits = ((__m512i)(lane < 16 ? low : high))[lane % 16];
    result[lane] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return (__m512i)result;
}

inline __m512 dot_pairs(__m512 sum, __m512i a, __m512i b) {
  return sum + (__m512)(a & 0xFFFF0000) * (__m512)(b & 0xFFFF0000) +
         (__m512)(a << 16) * (__m512)(b << 16);
}

template <class Words>
void add_pairs_vnni(Words& sums, const Words& a, const Words& b) {
  for (unsigned lane = 0; lane < sizeof(Words) / 4; ++lane) {
    const auto product = [&](int shift) {
      return std::int64_t{std::int16_t(a[lane] >> shift)} * std::int16_t(b[lane] >> shift);
    };
    sums[lane] = sums[lane] + product(0) + product(16);  // wraps, as the instruction does
  }
}

template <class Words>
void add_pairs_avx_vnni(Words& sums, const Words& a, const Words& b) {
  add_pairs_vnni(sums, a, b);
}

inline thread_local __m512i tile_rows[8][16];

struct Tiles {};

template <int kTile>
void tile_zero() {
  std::memset(tile_rows[kTile], 0, sizeof tile_rows[kTile]);
}

template <int kTile>
void tile_load(const void* from, long stride) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(&tile_rows[kTile][row], static_cast<const char*>(from) + row * stride, 64);
  }
}

template <int kTile>
void tile_store(void* to, long stride) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, &tile_rows[kTile][row], 64);
  }
}

template <int kSum, int kLeft, int kRight>
void tile_dot() {
  for (int row = 0; row < 16; ++row) {
    __m512 sum = (__m512)tile_rows[kSum][row];
    for (int pair = 0; pair < 16; ++pair) {
      sum = dot_pairs(sum, _mm512_set1_epi32(tile_rows[kLeft][row][pair]), tile_rows[kRight][pair]);
    }
    tile_rows[kSum][row] = (__m512i)sum;
  }
}

}  // namespace mso
