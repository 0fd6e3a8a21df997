// The product of two panels of 16-bit integers, each two vectors wide, into a block of floats.
#pragma once

#include "isa.h"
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
  Size pairs;  // of rows
  bool add;
  float* out;
};

template <int kCount>
struct Lanes {
  static constexpr int kLanes = kCount;
  typedef std::int32_t Words __attribute__((vector_size(4 * kCount), may_alias));
  typedef float Floats __attribute__((vector_size(4 * kCount), may_alias));
};

// Vectors pass by reference, so that these can be called from code of any instruction set.
struct PortablePairs : Lanes<8> {
  static void broadcast(Words& to, std::int32_t word) { to = Words{} + word; }
  static void add_pairs(Words& sums, const Words& a, const Words& b) {
    for (int j = 0; j < kLanes; ++j) {  // unsigned, since the integers of a NaN are arbitrary
      sums[j] = std::uint32_t(sums[j]) + first_of(a[j]) * first_of(b[j]) +
                second_of(a[j]) * second_of(b[j]);
    }
  }
};

#ifdef MSO_X86
struct Avx2Pairs : Lanes<8> {
  MSO_AVX2 static void broadcast(Words& to, std::int32_t word) { to = Words{} + word; }
  MSO_AVX2 static void add_pairs(Words& sums, const Words& a, const Words& b) {
    Words products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
  }
};

template <bool kVnni>
struct Avx512Pairs : Lanes<16> {
  MSO_AVX512 static void broadcast(Words& to, std::int32_t word) { to = Words{} + word; }
  MSO_AVX512 static void add_pairs(Words& sums, const Words& a, const Words& b) {
    kVnni ? add_pairs_vnni(sums, a, b) : add_pairs_avx512(sums, a, b);
  }
};
#endif

template <class Set, int kRows>
void multiply_rows(const PanelPair& panels, int top) {
  using Words = typename Set::Words;
  using Floats = typename Set::Floats;
  constexpr int kSide = 2 * Set::kLanes;
  Words sums[kRows][2] = {};
  const Word* left = panels.left.words + top;
  const auto* right = reinterpret_cast<const Words*>(panels.right.words);
#pragma GCC unroll 2
  for (const Words* end = right + 2 * panels.pairs; right < end; left += kSide, right += 2) {
    const Words low = right[0], high = right[1];
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      Words factor;
      Set::broadcast(factor, left[row]);
      Set::add_pairs(sums[row][0], factor, low);
      Set::add_pairs(sums[row][1], factor, high);
    }
  }
  auto* out = reinterpret_cast<Floats*>(panels.out + top * kSide);
  const auto* across = reinterpret_cast<const Floats*>(panels.right.scales);
  const float* down = panels.left.scales + top;
  const bool add = panels.add;
#pragma GCC unroll 32
  for (int i = 0; i < 2 * kRows; ++i) {
    const Floats part =
        __builtin_convertvector(sums[i / 2][i % 2], Floats) * (across[i % 2] * down[i / 2]);
    out[i] = add ? out[i] + part : part;
  }
}

// A third of a block's sums is what the registers hold.
template <class Set>
void multiply_panels(const PanelPair& panels) {
  constexpr int kSide = 2 * Set::kLanes, kFirst = (kSide + 2) / 3, kSecond = (kSide + 1) / 3;
  multiply_rows<Set, kFirst>(panels, 0);
  multiply_rows<Set, kSecond>(panels, kFirst);
  multiply_rows<Set, kSide / 3>(panels, kFirst + kSecond);
}

inline void multiply_panels(const PanelPair& panels) {
#ifdef MSO_X86
  const Isa isa = current_isa();
  if (isa >= Isa::kAvx512Vnni) return with_avx512([&] { multiply_panels<Avx512Pairs<1>>(panels); });
  if (isa == Isa::kAvx512) return with_avx512([&] { multiply_panels<Avx512Pairs<0>>(panels); });
  if (isa == Isa::kAvx2) return with_avx2([&] { multiply_panels<Avx2Pairs>(panels); });
#endif
  multiply_panels<PortablePairs>(panels);
}

}  // namespace mso
