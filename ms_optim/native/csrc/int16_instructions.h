// sums += the products of two vectors' 16-bit integers, added in pairs. This is assembly because
// GCC surrounds the intrinsics with copies that cost all of the gain. The tests can put a software
// model in this file's place.
#ifndef MSO_INT16_INSTRUCTIONS_H
#define MSO_INT16_INSTRUCTIONS_H

#include <cpuid.h>

#include "isa.h"

namespace mso {

inline bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

template <class Words>
MSO_AVX2 void add_pairs_avx_vnni(Words& sums, const Words& a, const Words& b) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
}

template <class Words>
MSO_AVX512 void add_pairs_vnni(Words& sums, const Words& a, const Words& b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}

}  // namespace mso

#endif
