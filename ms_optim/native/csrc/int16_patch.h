// A patch of a product of quantised matrices: one band of rows by one band of columns. It is summed
// in float32 and quantised while it is in the cache. Places and sizes are in blocks of kSide ×
// kSide.
#pragma once

#include <utility>

#include "grid.h"
#include "int16_kernels.h"
#include "matrices.h"
#include "pool.h"
#include "transpose.h"

namespace mso {

// A quantised matrix, whose summed index runs down its rows.
struct Factor {
  Grid grid;
  Size side;
  Word* words;
  float* scales;

  Word* words_at(Size row, Size column) const { return words + grid.at(row, column); }
  float* scales_at(Size row, Size column) const {
    return scales + (row / grid.height * grid.columns + column) * side;
  }
  Panel panel(Size index, Size column) const {
    const Range band = grid.band(index);
    return {words + grid.at(band, band.begin, column),
            scales + (index * grid.columns + column) * side};
  }
};

struct Symmetric {
  Factor rest;  // with zeros on its diagonal
  float* diagonal;
};

// In this thread's scratch, panel after panel, with one more panel for transposing.
template <int kSide>
class PatchSums {
 public:
  static constexpr Size kBlock = kSide * kSide, kWords = kBlock / 2;

  PatchSums(Patch patch, Patch next, bool lower)
      : rows(patch.rows),
        columns(patch.columns),
        next_(next),
        lower_(lower),
        data_(scratch().floats((rows.size() + 1) * columns.size() * kBlock)) {}

  float* at(Size i, Size j) const {
    return data_ + ((j - columns.begin) * rows.size() + i - rows.begin) * kBlock;
  }

  template <class Visit>
  void for_blocks(const Visit& visit) const {
    for (Size j = columns.begin; j < columns.end; ++j) {
      for (Size i = lower_ ? j : rows.begin; i < rows.end; ++i) visit(i, j, at(i, j));
    }
  }

  // These sums = leftᵀ · right, with epilogue(i, j, block) on each block as it is complete. If it
  // `prefetches`, prefetch(i, j, prefetcher) is called just before, to ask for what that will need.
  template <class Prefetch, class Epilogue>
  void multiply(const Factor& left, const Factor& right, bool prefetches, const Prefetch& prefetch,
                const Epilogue& epilogue) const {
    const Grid& grid = left.grid;
    Size quarters = 0;
    for (Size pass = 0; pass < grid.bands(); ++pass) {
      const bool last = pass + 1 == grid.bands();
      const Range k = grid.band(pass), next_k = grid.band(last ? 0 : pass + 1);
      const Patch coming = last ? next_ : Patch{rows, columns};
      for_blocks([&](Size i, Size j, float* block) {
        Prefetcher ahead;
        if (prefetches) {
          if (last) prefetch(i, j, ahead);
          const Size down = i - rows.begin, across = j - columns.begin;
          prefetch_block(ahead, left, {next_k, coming.rows}, across, down);
          prefetch_block(ahead, right, {next_k, coming.columns}, down, across);
        }
        const bool on_diagonal = lower_ && i == j;
        multiply_panels({left.panel(pass, i), right.panel(pass, j), k.size(), pass > 0, on_diagonal,
                         block, ahead});
        quarters += k.size() * (on_diagonal ? 3 : 4);
        if (last) epilogue(i, j, block);
      });
    }
    count_work(2 * quarters * kBlock * kSide / 4);
  }

  void store(const Factor& to) const {
    for (Size j = columns.begin; j < columns.end; ++j) {
      store_panel(at(rows.begin, j), rows, j, to);
    }
  }

  void store_transposed(const Factor& to) const {
    float* panel = at(rows.begin, columns.end);
    for (Size i = rows.begin; i < rows.end; ++i) {
      for (Size j = columns.begin; j < columns.end; ++j) {
        transpose_block(at(i, j), panel + (j - columns.begin) * kBlock);
      }
      store_panel(panel, columns, i, to);
    }
  }

  // Stores it and its mirror image. Entry i of the diagonal is its sum plus added(i).
  template <class Added>
  void store(const Symmetric& to, const Added& added) const {
    if (lower_) {
      for_blocks([&](Size i, Size j, float* block) {
        if (i != j) return transpose_block(block, at(j, i));
        mirror_quarter(block, kSide);
        for (Size row = 0; row < kSide; ++row) {
          const Size place = i * kSide + row;
          to.diagonal[place] = std::exchange(block[row * (kSide + 1)], 0) + added(place);
        }
      });
    } else {
      store_transposed(to.rest);
    }
    store(to.rest);
  }

  const Range rows, columns;

 private:
  // Block (i, j) of a patch, if it has one.
  static void prefetch_block(Prefetcher& ahead, const Factor& factor, Patch patch, Size i, Size j) {
    const auto [rows, columns] = patch;
    if (i >= rows.size() || j >= columns.size()) return;
    ahead.add(factor.words + factor.grid.at(rows, rows.begin + i, columns.begin + j), kWords);
  }

  static void store_panel(const float* panel, Range rows, Size column, const Factor& to) {
    vectorized(
        [=, words = to.words_at(rows.begin, column), scales = to.scales_at(rows.begin, column)] {
          quantize<kSide>(panel, rows.size() * kSide, words, scales);
        });
  }

  static void transpose_block(const float* from, float* to) {
    transpose(from, kSide, kSide, kSide, to, kSide);
  }

  const Patch next_;  // what this thread will probably compute after it
  const bool lower_;  // whether it lies on a symmetric matrix's diagonal, so that half is computed
  float* const data_;
};

}  // namespace mso
