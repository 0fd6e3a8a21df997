// Changing each entry of a float32 matrix, or of a part of one.
#pragma once

#include "matrices.h"
#include "numbers.h"
#include "pool.h"

namespace mso {

// Replaces each entry of a part of `out` by change(entry, its place in `out`).
template <class Change>
void change_part(float* out, Part part, Change change) {
  if (part.columns == part.stride) part.columns *= part.rows, part.rows = 1;
  vectorized([=] {
    for (Size row = 0; row < part.rows; ++row) {
      const Size begin = part.offset + row * part.stride;
#pragma omp simd
      for (Size i = begin; i < begin + part.columns; ++i) out[i] = change(out[i], i);
    }
  });
}

template <class Change>
void change_all(float* x, Size count, Change change) {
  constexpr Size kTask = 1 << 15;
  parallel_for(ceil_div(count, kTask), [&](Size index) {
    const Range chunk = nth_range(index, kTask, count);
    change_part(x, {chunk.begin, 1, chunk.size(), 0, false}, change);
  });
}

constexpr auto kRound = [](float value, Size) { return round_to_bfloat16(value); };

}  // namespace mso
