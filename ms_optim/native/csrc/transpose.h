// Transposes and copies of rectangles of 32-bit numbers.
#pragma once

#include "common.h"
#include "isa.h"

#ifdef MSO_X86
#include <immintrin.h>
#include <xmmintrin.h>
#endif

namespace mso {

#ifdef MSO_X86
// Strides count numbers, not bytes.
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

// Every x86-64 processor has these instructions.
inline void transpose_4x4(const float* from, Size from_stride, float* to, Size to_stride) {
  __m128 rows[4];
  for (int i = 0; i < 4; ++i) rows[i] = _mm_loadu_ps(from + i * from_stride);
  _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
  for (int i = 0; i < 4; ++i) _mm_storeu_ps(to + i * to_stride, rows[i]);
}
#endif

inline void copy_rows(const float* from, Size from_stride, Size rows, Size columns, float* to,
                      Size to_stride) {
  for (Size row = 0; row < rows; ++row) {
    std::copy_n(from + row * from_stride, columns, to + row * to_stride);
  }
}

inline void transpose(const float* from, Size from_stride, Size rows, Size columns, float* to,
                      Size to_stride) {
  for (Size top = 0; top < rows; top += 16) {
    for (Size left = 0; left < columns; left += 16) {
      const float* source = from + top * from_stride + left;
      float* target = to + left * to_stride + top;
      const Size height = std::min<Size>(16, rows - top),
                 width = std::min<Size>(16, columns - left);
#ifdef MSO_X86
      if (height == 16 && width == 16 && current_isa() >= Isa::kAvx512) {
        transpose_16x16(source, from_stride, target, to_stride);
        continue;
      }
      if (height == 16 && width == 16) {
        for (int j = 0; j < 16; j += 4) {
          for (int i = 0; i < 16; i += 4) {
            transpose_4x4(source + i * from_stride + j, from_stride, target + j * to_stride + i,
                          to_stride);
          }
        }
        continue;
      }
#endif
      for (Size j = 0; j < width; ++j) {
        for (Size i = 0; i < height; ++i) target[j * to_stride + i] = source[i * from_stride + j];
      }
    }
  }
}

}  // namespace mso
