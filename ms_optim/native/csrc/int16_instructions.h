// sums += the products of two vectors' 16-bit integers, added in pairs. This is assembly because
// GCC surrounds the intrinsics with copies that cost all of the gain. The tests can put a software
// model in this file's place.
#ifndef MSO_INT16_INSTRUCTIONS_H
#define MSO_INT16_INSTRUCTIONS_H

#include "isa.h"

namespace mso {

template <class Words>
MSO_AVX512 void add_pairs_vnni(Words& sums, const Words& a, const Words& b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}

template <class Words>
MSO_AVX512 void add_pairs_avx512(Words& sums, const Words& a, const Words& b) {
  Words products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
}

}  // namespace mso

#endif
