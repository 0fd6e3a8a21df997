// Blocks of 32 × 32 bfloat16 numbers, in the forms that AMX and AVX512-BF16 multiply.
//
// A block is two tiles of 16 × 16 words, and a word is a pair of numbers along the summed index.
// As a left factor, a row of words is a row of the block. As a right factor, tile h holds columns
// 16h to 16h + 15, and its row p holds the block's rows 2p and 2p + 1. Transposing the tiles turns
// either form of a block into the other form of its transpose.
#pragma once

#include <cstdint>

#include "bf16_instructions.h"
#include "common.h"
#include "transpose.h"

namespace mso {

constexpr int kSide = 32;

struct __attribute__((aligned(64), may_alias)) Block {
  std::uint32_t words[kSide][16];
};

struct alignas(64) Sums {
  float at[kSide][kSide];
};

MSO_BF16 inline void to_left(const float* from, Size stride, Block& left) {
  for (int row = 0; row < kSide; ++row, from += stride) {
    _mm512_store_si512(left.words[row], narrow(_mm512_loadu_ps(from), _mm512_loadu_ps(from + 16)));
  }
}

MSO_BF16 inline void left_to_right(const Block& left, Block& right) {
  // Word j of the result takes number j of one row, and number j of the next.
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __m512i low = _mm512_add_epi32(_mm512_mullo_epi32(lanes, _mm512_set1_epi32(0x10001)),
                                       _mm512_set1_epi32(kSide << 16));
  const __m512i high = _mm512_add_epi16(low, _mm512_set1_epi16(16));
  for (int pair = 0; pair < 16; ++pair) {
    const __m512i even = _mm512_load_si512(left.words[2 * pair]);
    const __m512i odd = _mm512_load_si512(left.words[2 * pair + 1]);
    _mm512_store_si512(right.words[pair], _mm512_permutex2var_epi16(even, low, odd));
    _mm512_store_si512(right.words[16 + pair], _mm512_permutex2var_epi16(even, high, odd));
  }
}

MSO_BF16 inline void flip(const Block& from, Block& to) {
  transpose_16x16(from.words[0], 16, to.words[0], 16);
  transpose_16x16(from.words[16], 16, to.words[16], 16);
}

// Sixteen numbers of a left factor, from `column` on.
MSO_BF16 inline __m512 widen(const Block& left, int row, int column) {
  const auto* halves = reinterpret_cast<const __m256i*>(&left.words[row][column / 2]);
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(*halves), 16));
}

// The two kernels: sums = (add ? sums : 0) + Σ left[k] · right[k], for k below `depth`.

inline void multiply_with_amx(const Block* left, const Block* right, Size depth, bool add,
                              Sums& sums) {
  constexpr long kWords = 64, kFloats = sizeof sums.at[0];
  if (add) {
    tile_load<0>(&sums.at[0][0], kFloats), tile_load<1>(&sums.at[0][16], kFloats);
    tile_load<2>(&sums.at[16][0], kFloats), tile_load<3>(&sums.at[16][16], kFloats);
  } else {
    tile_zero<0>(), tile_zero<1>(), tile_zero<2>(), tile_zero<3>();
  }
  for (Size k = 0; k < depth; ++k) {
    tile_load<4>(left[k].words[0], kWords);
    tile_load<6>(right[k].words[0], kWords);
    tile_dot<0, 4, 6>();
    tile_load<7>(right[k].words[16], kWords);
    tile_dot<1, 4, 7>();
    tile_load<5>(left[k].words[16], kWords);
    tile_dot<2, 5, 6>();
    tile_dot<3, 5, 7>();
  }
  tile_store<0>(&sums.at[0][0], kFloats), tile_store<1>(&sums.at[0][16], kFloats);
  tile_store<2>(&sums.at[16][0], kFloats), tile_store<3>(&sums.at[16][16], kFloats);
}

MSO_BF16 inline void multiply_with_avx512(const Block* left, const Block* right, Size depth,
                                          bool add, Sums& sums) {
  constexpr int kRows = 8;
  for (int top = 0; top < kSide; top += kRows) {
    __m512 low[kRows], high[kRows];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      low[i] = add ? _mm512_load_ps(&sums.at[top + i][0]) : _mm512_setzero_ps();
      high[i] = add ? _mm512_load_ps(&sums.at[top + i][16]) : _mm512_setzero_ps();
    }
    for (Size k = 0; k < depth; ++k) {
#pragma GCC unroll 1
      for (int pair = 0; pair < 16; ++pair) {
        const __m512i first = _mm512_load_si512(right[k].words[pair]);
        const __m512i second = _mm512_load_si512(right[k].words[16 + pair]);
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          const __m512i factor = _mm512_set1_epi32(left[k].words[top + i][pair]);
          low[i] = dot_pairs(low[i], factor, first);
          high[i] = dot_pairs(high[i], factor, second);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      _mm512_store_ps(&sums.at[top + i][0], low[i]);
      _mm512_store_ps(&sums.at[top + i][16], high[i]);
    }
  }
}

}  // namespace mso
