// The product of a strip of blocks with another. A block is a row-major square, two vectors wide.
#pragma once

#include "grid.h"
#include "matrices.h"

namespace mso {

// Blocks that will be needed, which the kernel brings into the level-2 cache a line at a time. In
// bursts they would take all the fill buffers, and stall its own loads.
class Lookahead {
 public:
  explicit Lookahead(Size block) : quarter_(block / 4) {}

  // Queues a patch of a matrix. What finds the queue full is left out.
  void add(const float* matrix, const Grid& grid, Patch patch) {
    const auto [rows, columns] = patch;
    for (Size index = rows.begin / grid.height; index * grid.height < rows.end; ++index) {
      const Range band = grid.band(index);
      if (queued_ == kMost) return;
      queue_[queued_++] = {matrix + grid.at(band, band.begin, columns.begin),
                           4 * band.size() * columns.size()};
    }
  }

  // One block, before all that is queued.
  void first(const float* block) { urgent_ = {block, 4}; }

  // The next quarter of a block, or `otherwise` if there is none.
  const float* take(const float* otherwise) {
    if (urgent_.quarters > 0) return take_from(urgent_);
    if (current_ == queued_) return otherwise;
    const float* start = take_from(queue_[current_]);
    current_ += queue_[current_].quarters == 0;
    return start;
  }

 private:
  static constexpr int kMost = 8;
  struct Region {
    const float* start;
    Size quarters;
  };

  const float* take_from(Region& region) const {
    --region.quarters;
    return (region.start += quarter_) - quarter_;
  }

  const Size quarter_;
  Region urgent_{}, queue_[kMost];
  int queued_ = 0, current_ = 0;
};

// What becomes of the numbers that a result already holds. A sum rounds least while it is small, so
// they are added last, unless its first terms cancel them. That takes a scale of -1.
enum class Earlier { kDropped, kAddedLast, kCancelled };

// out = earlier + scale · Σ left[k] · right[k], for k below `depth`. The right blocks follow each
// other, and the left ones are `jump` apart.
struct Strips {
  const float *left, *right;
  Size depth, jump;
  float scale;
  Earlier earlier;
  float* out;
};

void multiply_strips(const Strips& strips, Lookahead& ahead);

// The same with each left block transposed. Of a block `on_diagonal` of a symmetric result, the
// upper right quarter is left out.
void multiply_transposed_strips(const Strips& strips, bool on_diagonal, Lookahead& ahead);

}  // namespace mso
