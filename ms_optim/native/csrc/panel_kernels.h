// The product of a strip of blocks with another. A block is a row-major square, two vectors wide.
#pragma once

#include <immintrin.h>

#include "block_rows.h"
#include "isa.h"
#include "prefetch.h"

namespace mso {

// out = (add ? out : 0) + scale · Σ left[k] · right[k], for k below `depth`. The right blocks
// follow each other. So do the left ones if they are stored transposed; else they are `jump` apart.
struct Strips {
  const float *left, *right;
  Size depth, jump;
  float scale;
  bool add, on_diagonal;
  float* out;
  Prefetcher& ahead;
};

// Vectors pass by reference, so that these can be called from code of any instruction set.
struct Avx2 {
  using Vector = __m256;
  static constexpr int kLanes = 8;
  MSO_AVX2 static void load(Vector& to, const float* from) { to = _mm256_load_ps(from); }
  MSO_AVX2 static void store(float* to, const Vector& from) { _mm256_store_ps(to, from); }
  MSO_AVX2 static void add_product(Vector& sum, float factor, const Vector& by) {
    sum = _mm256_fmadd_ps(_mm256_set1_ps(factor), by, sum);
  }
};

struct Avx512 {
  using Vector = __m512;
  static constexpr int kLanes = 16;
  MSO_AVX512 static void load(Vector& to, const float* from) { to = _mm512_load_ps(from); }
  MSO_AVX512 static void store(float* to, const Vector& from) { _mm512_store_ps(to, from); }
  MSO_AVX512 static void add_product(Vector& sum, float factor, const Vector& by) {
    sum = _mm512_fmadd_ps(_mm512_set1_ps(factor), by, sum);
  }
};

template <class Set, bool kTransposed, int kTop, int kRows, int kVectors>
void multiply_rows(const Strips& strips) {
  constexpr int kSide = 2 * Set::kLanes;
  constexpr int kDown = kTransposed ? 1 : kSide, kAlong = kTransposed ? kSide : 1;
  typename Set::Vector sums[kRows][kVectors] = {}, low, high;
  const float* right = strips.right;
  for (Size block = 0; block < strips.depth; ++block) {
    const float* left = strips.left + block * strips.jump + kTop * kDown;
    strips.ahead.advance();
#pragma GCC unroll 4
    for (int k = 0; k < kSide; ++k, left += kAlong, right += kSide) {
      Set::load(low, right), Set::load(high, right + Set::kLanes);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        Set::add_product(sums[row][0], left[row * kDown], low);
        if constexpr (kVectors == 2) Set::add_product(sums[row][1], left[row * kDown], high);
      }
    }
  }
  // Adding the earlier passes last keeps a long sum's rounding error small.
  float* const first = strips.out + kTop * kSide;
  const float scale = strips.scale;
  const bool add = strips.add;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* out = first + i / kVectors * kSide + i % kVectors * Set::kLanes;
    typename Set::Vector total = {};
    if (add) Set::load(total, out);
    Set::add_product(total, scale, sums[i / kVectors][i % kVectors]);
    Set::store(out, total);
  }
}

template <class Set, bool kTransposed>
void multiply_strips(const Strips& strips) {
  const bool on_diagonal = kTransposed && strips.on_diagonal;
  for_register_tiles<Set::kLanes>(on_diagonal, [&](auto top, auto rows, auto vectors) {
    multiply_rows<Set, kTransposed, top(), rows(), vectors()>(strips);
  });
}

template <bool kTransposed>
void multiply_strips(const Strips& strips) {
  if (current_isa() >= Isa::kAvx512) {
    with_avx512([&] { multiply_strips<Avx512, kTransposed>(strips); });
  } else {
    with_avx2([&] { multiply_strips<Avx2, kTransposed>(strips); });
  }
}

}  // namespace mso
