#include "transpose.h"

namespace mso {
namespace {

// By `kWhole`, if there is one, in the squares of kSide that fit, and else number by number.
template <Size kSide, auto kWhole>
void in_squares(const float* from, Size from_stride, Size rows, Size columns, float* to,
                Size to_stride) {
  for (Size top = 0; top < rows; top += kSide) {
    for (Size left = 0; left < columns; left += kSide) {
      const float* source = from + top * from_stride + left;
      float* target = to + left * to_stride + top;
      const Size height = std::min(kSide, rows - top), width = std::min(kSide, columns - left);
      if constexpr (!std::is_null_pointer_v<decltype(kWhole)>) {
        if (height == kSide && width == kSide) {
          kWhole(source, from_stride, target, to_stride);
          continue;
        }
      }
      for (Size j = 0; j < width; ++j) {
        for (Size i = 0; i < height; ++i) target[j * to_stride + i] = source[i * from_stride + j];
      }
    }
  }
}

#ifdef MSO_X86
// The loads put rows i and i + 4 side by side, and each half is then transposed as 4 × 4.
MSO_AVX2 inline void transpose_8x8(const float* from, Size from_stride, float* to, Size to_stride) {
  for (int half = 0; half < 2; ++half, from += 4, to += 4 * to_stride) {
    __m256 rows[4];
    for (int i = 0; i < 4; ++i) {
      rows[i] = _mm256_loadu2_m128(from + (i + 4) * from_stride, from + i * from_stride);
    }
    const __m256 a = _mm256_unpacklo_ps(rows[0], rows[2]), b = _mm256_unpacklo_ps(rows[1], rows[3]);
    const __m256 c = _mm256_unpackhi_ps(rows[0], rows[2]), d = _mm256_unpackhi_ps(rows[1], rows[3]);
    _mm256_storeu_ps(to, _mm256_unpacklo_ps(a, b));
    _mm256_storeu_ps(to + to_stride, _mm256_unpackhi_ps(a, b));
    _mm256_storeu_ps(to + 2 * to_stride, _mm256_unpacklo_ps(c, d));
    _mm256_storeu_ps(to + 3 * to_stride, _mm256_unpackhi_ps(c, d));
  }
}
#endif

}  // namespace

void copy_rows(const float* from, Size from_stride, Size rows, Size columns, float* to,
               Size to_stride) {
  vectorized([=] {
    for (Size row = 0; row < rows; ++row) {
#pragma omp simd
      for (Size j = 0; j < columns; ++j) to[row * to_stride + j] = from[row * from_stride + j];
    }
  });
}

void transpose(const float* from, Size from_stride, Size rows, Size columns, float* to,
               Size to_stride) {
#ifdef MSO_X86
  if (current_isa() >= Isa::kAvx512) {
    return in_squares<16, transpose_16x16>(from, from_stride, rows, columns, to, to_stride);
  }
  if (current_isa() >= Isa::kAvx2) {
    return with_avx2(
        [=] { in_squares<8, transpose_8x8>(from, from_stride, rows, columns, to, to_stride); });
  }
#endif
  in_squares<16, nullptr>(from, from_stride, rows, columns, to, to_stride);
}

}  // namespace mso
