// The product of two panels of 16-bit integers, each two vectors wide, into a block of floats.
#pragma once

#include "block_rows.h"
#include "isa.h"
#include "prefetch.h"
#include "quantize.h"

#ifdef MSO_X86
#include "int16_instructions.h"
#endif

namespace mso {

struct Panel {
  const Word* words;
  const float* scales;
};

// out = (add ? out : 0) + leftᵀ · right
struct PanelPair {
  Panel left, right;
  Size depth;  // in square blocks
  bool add, on_diagonal;
  float* out;
  Prefetcher& ahead;
};

template <int kCount>
struct Lanes {
  static constexpr int kLanes = kCount;
  typedef std::int32_t Words __attribute__((vector_size(4 * kCount), may_alias));
  typedef float Floats __attribute__((vector_size(4 * kCount), may_alias));
};

// Vectors pass by reference, so that these can be called from code of any instruction set.
#ifdef MSO_X86
template <bool kVnni>
struct Avx2Pairs : Lanes<8> {
  MSO_AVX2 static void broadcast(Words& to, std::int32_t word) { to = Words{} + word; }
  MSO_AVX2 static void add_pairs(Words& sums, const Words& a, const Words& b) {
    if constexpr (kVnni) return add_pairs_avx_vnni(sums, a, b);
    Words products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
  }
};

struct Avx512Pairs : Lanes<16> {
  MSO_AVX512 static void broadcast(Words& to, std::int32_t word) { to = Words{} + word; }
  MSO_AVX512 static void add_pairs(Words& sums, const Words& a, const Words& b) {
    add_pairs_vnni(sums, a, b);
  }
};
#endif

template <class Set, int kRows, int kVectors>
void multiply_rows(const PanelPair& panels, Size top) {
  using Words = typename Set::Words;
  using Floats = typename Set::Floats;
  constexpr int kSide = 2 * Set::kLanes;
  Words sums[kRows][kVectors] = {};
  const Word* left = panels.left.words + top;
  const auto* right = reinterpret_cast<const Words*>(panels.right.words);
  for (Size block = 0; block < panels.depth; ++block) {
    panels.ahead.advance();
#pragma GCC unroll 8
    for (int pair = 0; pair < kSide / 2; ++pair, left += kSide, right += 2) {
      const Words low = right[0], high = right[1];
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        Words factor;
        Set::broadcast(factor, left[row]);
        Set::add_pairs(sums[row][0], factor, low);
        if constexpr (kVectors == 2) Set::add_pairs(sums[row][1], factor, high);
      }
    }
  }
  auto* out = reinterpret_cast<Floats*>(panels.out + top * kSide);
  const auto* across = reinterpret_cast<const Floats*>(panels.right.scales);
  const Floats scales[] = {across[0], across[1]};
  const float* down = panels.left.scales + top;
  const bool add = panels.add;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int row = i / kVectors, half = i % kVectors;
    const Floats part =
        __builtin_convertvector(sums[row][half], Floats) * (scales[half] * down[row]);
    out[2 * row + half] = add ? out[2 * row + half] + part : part;
  }
}

template <class Set>
void multiply_panels(const PanelPair& panels) {
  for_register_tiles<Set::kLanes>(panels.on_diagonal, [&](auto top, auto rows, auto vectors) {
    multiply_rows<Set, rows(), vectors()>(panels, top);
  });
}

// It needs AVX2, or AVX-512 with VNNI.
inline void multiply_panels(const PanelPair& panels) {
#ifdef MSO_X86
  const Isa isa = current_isa();
  if (isa >= Isa::kAvx512Vnni) return with_avx512([&] { multiply_panels<Avx512Pairs>(panels); });
  if (isa == Isa::kAvxVnni) return with_avx2([&] { multiply_panels<Avx2Pairs<1>>(panels); });
  with_avx2([&] { multiply_panels<Avx2Pairs<0>>(panels); });
#endif
}

}  // namespace mso
