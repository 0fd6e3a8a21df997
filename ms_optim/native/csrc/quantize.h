// Panels of 16-bit integers. A panel's summed index runs down its rows, and a word holds a column's
// numbers of two rows that follow each other. That one form serves as a left factor, a word at a
// time, and as a right factor, a vector at a time.
#pragma once

#include <cmath>

#include "numbers.h"

namespace mso {

using Word __attribute__((may_alias)) = std::uint32_t;

inline std::int32_t first_of(std::uint32_t word) { return std::int32_t(word << 16) >> 16; }
inline std::int32_t second_of(std::uint32_t word) { return std::int32_t(word) >> 16; }

constexpr Size kDeepestPanel = 256;  // in rows

// By Cauchy-Schwarz, a sum of products is at most the product of two columns' norms, and so fits
// 32 bits while each norm is at most √(2³¹ - 1) = 46,340.95. Rounding adds at most √256 / 2 = 8 to
// a norm, and the float32 arithmetic below less than 1.
constexpr float kLargestNorm = 46330, kLargestEntry = 32767;
static_assert(kDeepestPanel <= 256);

// Quantises an even number of rows. A number is then its integer times its column's scale.
template <int kWidth>
void quantize(const float* from, Size rows, Word* words, float* scales) {
  const float* end = from + rows * kWidth;
  float sums[2 * kWidth] = {}, largest[2 * kWidth] = {}, factors[kWidth];
  for (const float* pair = from; pair < end; pair += 2 * kWidth) {
#pragma omp simd
    for (int j = 0; j < 2 * kWidth; ++j) {
      const float square = pair[j] * pair[j];
      sums[j] += square;
      largest[j] = largest[j] > square ? largest[j] : square;
    }
  }
#pragma omp simd
  for (int j = 0; j < kWidth; ++j) {
    constexpr float kUnderflow = 0x1p-100f;  // more than all the squares that were flushed to zero
    constexpr float kRatio = kLargestNorm / kLargestEntry;
    const float by_norm = sums[j] + sums[kWidth + j] + kUnderflow;
    const float by_entry =
        kRatio * kRatio * (largest[j] > largest[kWidth + j] ? largest[j] : largest[kWidth + j]);
    const float jitter = 1 - j * j * 0x1p-15f;  // so that equal columns' errors do not add up
    factors[j] = jitter * kLargestNorm / std::sqrt(by_entry > by_norm ? by_entry : by_norm);
  }
  // Adding this leaves the nearest integer in a float's low bits. Unlike a cast, it is defined for
  // NaN, which then lives on in the scale.
  constexpr float kRounder = 0x1.8p23f;
  float rounded_sums[kWidth] = {};
  for (const float* pair = from; pair < end; pair += 2 * kWidth, words += kWidth) {
#pragma omp simd
    for (int j = 0; j < kWidth; ++j) {
      const float first = pair[j] * factors[j] + kRounder;
      const float second = pair[kWidth + j] * factors[j] + kRounder;
      words[j] = (bits_of(first) & 0xFFFF) | bits_of(second) << 16;
      rounded_sums[j] +=
          (first - kRounder) * (first - kRounder) + (second - kRounder) * (second - kRounder);
    }
  }
  // The scale gives the column its norm back. Equal entries all round the same way, which would
  // move a singular value near 1, where the iteration is steepest.
#pragma omp simd
  for (int j = 0; j < kWidth; ++j) {
    const float rounded = rounded_sums[j] > 1 ? rounded_sums[j] : 1;
    scales[j] = std::sqrt(sums[j] + sums[kWidth + j]) / std::sqrt(rounded);
  }
}

}  // namespace mso
