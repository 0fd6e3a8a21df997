// The sweeps of cholesky.h on panels. Each row of blocks is a pivot, and the sweeps of one band
// update A together. Only A's lower half is kept, until the end.

#include "cholesky.h"
#include "panels.h"
#include "patches.h"
#include "transpose.h"

namespace mso {
namespace {

Earlier earlier(bool cleared) { return cleared ? Earlier::kDropped : Earlier::kCancelled; }

class BandSweep {
 public:
  BandSweep(float* a, float* v, const Grid& grid, Size side, Range band)
      : a_(a), v_(v), grid_(grid), side_(side), band_(band) {}

  // The band's own columns come first, since all others need them.
  void solve() const {
    for (Size r = band_.begin; r < band_.end; ++r) {
      solve(r, r);
      for (Size j = band_.begin; j < band_.end; ++j) {
        if (j != r) solve(r, j);
      }
    }
    const Size per_column = band_.size() * band_.size() / 2 * grid_.block * side_;
    const Size together = ceil_div(kSmallestTask / 4, per_column + 1);
    parallel_for(ceil_div(grid_.columns, together), [&](Size index) {
      const Range columns = nth_range(index, together, grid_.columns);
      for (Size j = columns.begin; j < columns.end; ++j) {
        if (is_pivot(j)) continue;
        for (Size r = band_.begin; r < band_.end; ++r) solve(r, j);
      }
    });
  }

  // A <- A - Vᵀ·V
  void update() const {
    const Grid rows{band_.size(), grid_.columns, band_.size(), grid_.block};
    const auto needs = [&](Patch patch, Size, Lookahead& ahead) {
      ahead.add(v_, rows, {rows.band(0), patch.rows});
      ahead.add(v_, rows, {rows.band(0), patch.columns});
    };
    const auto multiply = [&](Size i, Size j, Size, Lookahead& ahead) {
      const Size top = std::max(first_row(i), first_row(j));
      const bool cleared = is_pivot(i) || is_pivot(j);
      float* out = a(i, j);
      ahead.first(out);
      multiply_transposed_strips(
          {v(top, i), v(top, j), band_.end - top, grid_.block, -1, earlier(cleared), out}, false,
          ahead);
      if (band_.end == grid_.rows && i != j) transpose(out, side_, side_, side_, a(j, i), side_);
    };
    for_patches({grid_, side_, band_.size(), 1, true}, needs, multiply);
  }

  // The number of products of two blocks in both stages.
  Size products() const {
    const Size d = band_.size(), others = grid_.columns - d;
    const Size own = d * (d - 1) * (2 * d + 5) / 6 + d * (d + 1) * (d + 2) / 6;
    return own + others * d * (d + 1) + d * others * (others + 1) / 2;
  }

 private:
  float* a(Size i, Size j) const { return a_ + grid_.at(i, j); }
  float* v(Size r, Size j) const { return v_ + (j * band_.size() + r - band_.begin) * grid_.block; }
  bool is_pivot(Size j) const { return band_.begin <= j && j < band_.end; }
  // A pivot's column of A is cleared by its sweep, so the rows of V before that no longer count.
  Size first_row(Size j) const { return is_pivot(j) ? j : band_.begin; }

  // Block (r, j) of V, from that of A as the band's earlier sweeps would have left it.
  void solve(Size r, Size j) const {
    alignas(64) float block[kLargestPivot * kLargestPivot];
    const bool cleared = is_pivot(j) && j < r;
    if (j > r) {
      transpose(a(j, r), side_, side_, side_, block, side_);
    } else if (!cleared) {
      std::copy_n(a(r, j), grid_.block, block);
    }
    Lookahead ahead(grid_.block);
    if (r + 1 < band_.end) ahead.first(a(std::max(r + 1, j), std::min(r + 1, j)));
    if (const Size top = cleared ? j : band_.begin; top < r) {
      multiply_transposed_strips(
          {v(top, r), v(top, j), r - top, grid_.block, -1, earlier(cleared), block}, false, ahead);
    }
    if (j == r) return negated_inverse_factor(block, side_, side_, v(r, r));
    multiply_strips({v(r, r), block, 1, 0, -1, Earlier::kDropped, v(r, j)}, ahead);
  }

  float *const a_, *const v_;
  const Grid& grid_;
  const Size side_;
  const Range band_;
};

}  // namespace

void PanelProducts::invert(float* a, float* spare) const {
  const Grid grid = square();
  for (Size index = 0; index < grid.bands(); ++index) {
    const BandSweep sweep(a, spare, grid, side_, grid.band(index));
    sweep.solve();
    sweep.update();
    count_blocks(sweep.products());
  }
}

}  // namespace mso
