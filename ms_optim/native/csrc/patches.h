// How a product on panels is cut into tasks, and the order of the blocks within one.
//
// A task is a patch of the result, which stays in the level-2 cache while the summed index goes by
// in passes of one band. During each pass, the factors of the next are fetched.
#pragma once

#include <cmath>
#include <vector>

#include "caches.h"
#include "pool.h"
#include "strips.h"

namespace mso {

struct BlockProduct {
  Grid result;
  Size side;           // of a block, in floats
  Size depth, passes;  // the first in blocks
  bool lower;          // whether the blocks above the diagonal are left out

  Size blocks() const {
    return lower ? result.rows * (result.rows + 1) / 2 : result.rows * result.columns;
  }
  bool worth_sharing() const { return blocks() * depth * result.block * side > kSmallestTask; }

  // Each takes up to a quarter of the cache, and less if idle threads would otherwise get none.
  std::vector<Patch> patches(Size threads) const {
    const Size fitting = std::sqrt(caches.level2 / 4 / sizeof(float)) / side;
    const Size height = std::max<Size>(1, fitting / result.height) * result.height;
    const Size even = threads > 1 ? ceil_div(blocks(), 3 * threads * height) : height;
    const Size width = std::min(even, height);
    std::vector<Patch> found;
    for (Size index = ceil_div(result.rows, height) - 1; index >= 0; --index) {
      const Range rows = nth_range(index, height, result.rows);
      const Size end = lower ? rows.end : result.columns;
      for (Size group = 0; group * width < end; ++group) {
        found.push_back({rows, nth_range(group, width, end)});
      }
    }
    return found;
  }
};

// Calls multiply(i, j, pass, lookahead) on each block of the result in each pass. What a pass over
// a patch reads, needs(patch, pass, lookahead) queues. The cut changes no bit of the result.
template <class Needs, class Multiply>
void for_patches(const BlockProduct& product, const Needs& needs, const Multiply& multiply) {
  const Size threads = product.worth_sharing() ? available_threads() : 1;
  const std::vector<Patch> patches = product.patches(threads);
  const Size count = patches.size();
  const auto compute = [&](Size index) {
    const auto [rows, columns] = patches[index];
    for (Size pass = 0; pass < product.passes; ++pass) {
      Lookahead ahead(product.result.block);
      if (pass + 1 < product.passes) {
        needs(patches[index], pass + 1, ahead);
      } else if (index + threads < count) {  // probably this thread's next
        needs(patches[index + threads], 0, ahead);
      }
      for (Size j = columns.begin; j < columns.end; ++j) {
        for (Size i = product.lower ? std::max(j, rows.begin) : rows.begin; i < rows.end; ++i) {
          multiply(i, j, pass, ahead);
        }
      }
    }
  };
  if (product.worth_sharing()) return parallel_for(count, compute);
  for (Size index = 0; index < count; ++index) compute(index);
}

}  // namespace mso
