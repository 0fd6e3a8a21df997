// Every use of AVX512-BF16 and AMX. The tests can put a software model in this file's place.
#ifndef MSO_BF16_INSTRUCTIONS_H
#define MSO_BF16_INSTRUCTIONS_H

#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "isa.h"

#define MSO_BF16 __attribute__((target(MSO_AVX512_FEATURES ",avx512bf16")))

namespace mso {

inline bool has_avx512_bf16() { return __builtin_cpu_supports("avx512bf16"); }

// Linux gives a process the tile registers only when it asks.
inline bool enable_amx() {
  constexpr unsigned kBf16AndTile = 1u << 22 | 1u << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16AndTile) == kBf16AndTile &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// 32 bfloat16 numbers: those of `low`, then those of `high`.
MSO_BF16 inline __m512i narrow(__m512 low, __m512 high) {
  return (__m512i)_mm512_cvtne2ps_pbh(high, low);
}

// Adds to each lane the dot product of a pair from `a` and a pair from `b`.
MSO_BF16 inline __m512 dot_pairs(__m512 sum, __m512i a, __m512i b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

// The tile instructions are assembly because GCC's intrinsics do not say which memory they read.

// While it lives, this thread has eight tiles of 16 rows of 64 bytes.
struct Tiles {
  Tiles() {
    alignas(64) unsigned char config[64] = {1};  // palette 1
    for (int tile = 0; tile < 8; ++tile) config[16 + 2 * tile] = 64, config[48 + tile] = 16;
    asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
  }
  ~Tiles() { asm volatile("tilerelease"); }
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;
};

template <int kTile>
inline void tile_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
inline void tile_load(const void* from, long stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
inline void tile_store(void* to, long stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
}

template <int kSum, int kLeft, int kRight>
inline void tile_dot() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kLeft), "i"(kRight));
}

}  // namespace mso

#endif
