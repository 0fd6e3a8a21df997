// Transposes and copies of rectangles of 32-bit numbers. Strides count numbers, not bytes.
#pragma once

#include "common.h"
#include "isa.h"

#ifdef MSO_X86
#include <immintrin.h>
#endif

namespace mso {

#ifdef MSO_X86
MSO_AVX512 inline void transpose_16x16(const void* from, Size from_stride, void* to,
                                       Size to_stride) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  __m512i rows[16], mixed[16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    rows[i] = _mm512_loadu_si512(static_cast<const float*>(from) + i * from_stride);
  }
  // A perfect shuffle turns an element's 8-bit index by one bit; four swap its row and column.
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      mixed[2 * i] = _mm512_permutex2var_epi32(rows[i], low, rows[i + 8]);
      mixed[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], high, rows[i + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i)
    _mm512_storeu_si512(static_cast<float*>(to) + i * to_stride, rows[i]);
}
#endif

void copy_rows(const float* from, Size from_stride, Size rows, Size columns, float* to,
               Size to_stride);
void transpose(const float* from, Size from_stride, Size rows, Size columns, float* to,
               Size to_stride);

}  // namespace mso
