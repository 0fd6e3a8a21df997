// sum += factor · by, on vectors of floats. This is assembly because GCC moves the intrinsic's sums
// from register to register, and even to the stack. The tests can put a software model in this
// file's place.
#ifndef MSO_FLOAT32_INSTRUCTIONS_H
#define MSO_FLOAT32_INSTRUCTIONS_H

#include <immintrin.h>

#include "isa.h"

namespace mso {

// Vectors pass by reference, so that these can be called from code of any instruction set.
MSO_AVX2 inline void add_product(__m256& sum, float factor, const __m256& by) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(_mm256_set1_ps(factor)), "x"(by));
}

MSO_AVX512 inline void add_product(__m512& sum, float factor, const __m512& by) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_ps(factor)), "v"(by));
}

}  // namespace mso

#endif
