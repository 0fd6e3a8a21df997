#include "strips.h"

#include "block_rows.h"
#include "isa.h"
#include "prefetch.h"

#ifdef MSO_X86
#include "float32_instructions.h"
#endif

namespace mso {

#ifdef MSO_X86

namespace {

struct Avx2 {
  using Vector = __m256;
  static constexpr int kLanes = 8;
};

struct Avx512 {
  using Vector = __m512;
  static constexpr int kLanes = 16;
};

// The right strip stays in the level-1 cache. The left one comes from level 2, just ahead of its
// use.
template <class Set, bool kTransposed, int kTop, int kRows, int kVectors>
void multiply_rows(const Strips& strips, Lookahead& ahead) {
  constexpr int kSide = 2 * Set::kLanes, kUnrolled = 4, kLine = 16;
  constexpr int kDown = kTransposed ? 1 : kSide, kAlong = kTransposed ? kSide : 1;
  // Whether these rows of a transposed strip reach a cache line that the rows above did not.
  constexpr bool kNewLine = kTop == 0 || (kTop - 1) / kLine < (kTop + kRows - 1) / kLine;
  using Vector = typename Set::Vector;
  Vector sums[kRows][kVectors] = {};
  const auto out = [first = reinterpret_cast<Vector*>(strips.out) + 2 * kTop](int i) -> Vector& {
    return first[i / kVectors * 2 + i % kVectors];
  };
  if (strips.earlier == Earlier::kCancelled) {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      add_product(sums[i / kVectors][i % kVectors], -1, out(i));
    }
  }
  const float* right = strips.right;
  for (Size block = 0; block < strips.depth; ++block) {
    const float* left = strips.left + block * strips.jump + kTop * kDown;
    const float* later = ahead.take(right);
    const float* next =
        block + 1 < strips.depth ? left + strips.jump : strips.left + (kTop + kRows) * kDown;
#pragma GCC unroll 1
    for (int first = 0; first < kSide; first += kUnrolled, later += kSide) {
      for (int line = 0; line < kSide; line += kLine) fetch_line<2>(later, line);
      if constexpr (!kTransposed) {
        for (int line = 0; line < kRows * kUnrolled; line += kLine) fetch_line(next, line);
        next += kRows * kUnrolled;
      }
#pragma GCC unroll 4
      for (int k = 0; k < kUnrolled; ++k, left += kAlong, right += kSide) {
        const auto* halves = reinterpret_cast<const Vector*>(right);
        const Vector low = halves[0], high = halves[1];
        if constexpr (kTransposed && kNewLine) fetch_line(left, 8 * kSide + kRows - 1);
#pragma GCC unroll 16
        for (int row = 0; row < kRows; ++row) {
          add_product(sums[row][0], left[row * kDown], low);
          if constexpr (kVectors == 2) add_product(sums[row][1], left[row * kDown], high);
        }
      }
    }
  }
  const float scale = strips.scale;
  const bool add = strips.earlier == Earlier::kAddedLast;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    Vector total = {};
    if (add) total = out(i);
    add_product(total, scale, sums[i / kVectors][i % kVectors]);
    out(i) = total;
  }
}

template <class Set, bool kTransposed>
void multiply(const Strips& strips, bool on_diagonal, Lookahead& ahead) {
  for_register_tiles<Set::kLanes>(
      kTransposed && on_diagonal, [&](auto top, auto rows, auto vectors) {
        multiply_rows<Set, kTransposed, top(), rows(), vectors()>(strips, ahead);
      });
}

template <bool kTransposed>
void multiply(const Strips& strips, bool on_diagonal, Lookahead& ahead) {
  if (current_isa() >= Isa::kAvx512) {
    with_avx512([&] { multiply<Avx512, kTransposed>(strips, on_diagonal, ahead); });
  } else {
    with_avx2([&] { multiply<Avx2, kTransposed>(strips, on_diagonal, ahead); });
  }
}

}  // namespace

void multiply_strips(const Strips& strips, Lookahead& ahead) {
  multiply<false>(strips, false, ahead);
}

void multiply_transposed_strips(const Strips& strips, bool on_diagonal, Lookahead& ahead) {
  multiply<true>(strips, on_diagonal, ahead);
}

#else  // `has_panels` is then never true

void multiply_strips(const Strips&, Lookahead&) {}
void multiply_transposed_strips(const Strips&, bool, Lookahead&) {}

#endif

}  // namespace mso
