#include "cholesky.h"

#include <cmath>

#include "isa.h"

namespace mso {
namespace {

constexpr float kLeastPivot = 0.5f;

// Elimination turns the rows of [A | -I] into those of [Lᵀ | -W], one after the other.
template <int kWidth>
void eliminate(const float* a, Size stride, Size size, float* out) {
  alignas(64) float done[kWidth][2 * kWidth];
  for (Size i = 0; i < size; ++i) {
    std::fill_n(done[i], 2 * kWidth, 0.0f);
    for (Size j = i; j < size; ++j) done[i][j] = a[j * stride + i];
    done[i][kWidth + i] = -1;
  }
  for (Size i = 0; i < size; ++i) {
    const float pivot = done[i][i];
    const float scale = 1 / std::sqrt(pivot < kLeastPivot ? kLeastPivot : pivot);
    alignas(64) float row[2 * kWidth];
#pragma omp simd
    for (int j = 0; j < 2 * kWidth; ++j) row[j] = scale * done[i][j];
    for (Size below = i + 1; below < size; ++below) {
      const float factor = row[below];
#pragma omp simd
      for (int j = 0; j < 2 * kWidth; ++j) done[below][j] -= factor * row[j];
    }
    std::copy_n(row + kWidth, size, out + i * size);
  }
}

}  // namespace

void negated_inverse_factor(const float* a, Size stride, Size size, float* out) {
  vectorized([=] {
    size <= kLargestPivot / 2 ? eliminate<kLargestPivot / 2>(a, stride, size, out)
                              : eliminate<kLargestPivot>(a, stride, size, out);
  });
}

}  // namespace mso
