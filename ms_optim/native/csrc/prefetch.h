// Bringing what comes next into the cache, a few lines at a time, while a kernel works on what is
// there. The processor's own prefetcher starts only once lines are being missed.
#pragma once

#include "common.h"

namespace mso {

// In floats. The operands of a smaller matrix stay in the level-2 cache.
constexpr Size kSmallestPrefetched = 1 << 17;

template <int kCacheLevel = 1>
void fetch_line(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - kCacheLevel);
}

// The line may lie past the end of the array.
template <int kCacheLevel = 1>
void fetch_line(const float* array, Size index) {
  fetch_line<kCacheLevel>(reinterpret_cast<std::uintptr_t>(array) + index * sizeof(float));
}

// Calls update(i) for each i below `count`, vectorised, and reads ahead in the arrays that it uses.
// MindSpore aligns tensors to 16 bytes, where each 64-byte vector would straddle two cache lines.
// Vectors of half that width are a quarter faster, since these loops only wait for memory.
template <class Update, class... Floats>
void stream(Size count, const Update& update, const Floats*... arrays) {
  constexpr Size kLine = 16, kAhead = 192;
  Size first = 0;
  for (; first + kLine <= count; first += kLine) {
    (fetch_line(arrays, first + kAhead), ...);
#pragma omp simd simdlen(8)
    for (Size i = 0; i < kLine; ++i) update(first + i);
  }
  for (; first < count; ++first) update(first);
}

// For the 16-bit kernels, which call `advance` between blocks.
class Prefetcher {
 public:
  // Both count 32-bit words. What finds the queue full is left out.
  void add(const void* start, Size count) { add_rows(start, ceil_div(count, kRow), kRow); }
  void add_rows(const void* start, Size rows, Size stride) {
    if (queued_ == kMost) return;
    queue_[queued_++] = {reinterpret_cast<std::uintptr_t>(start), rows, 4 * stride};
  }

  void advance() {
    if (current_ == queued_) return;
    Region& region = queue_[current_];
#pragma GCC unroll 4
    for (int row = 0; row < kRowsAtOnce; ++row, region.start += region.stride) {
      fetch_line(region.start);
      fetch_line(region.start + 64);
    }
    current_ += (region.rows -= kRowsAtOnce) <= 0;
  }

 private:
  static constexpr Size kRow = 32;  // two cache lines
  static constexpr int kMost = 6, kRowsAtOnce = 4;

  struct Region {
    std::uintptr_t start;  // not a pointer, since it may run past the end of its array
    Size rows, stride;
  };
  Region queue_[kMost];
  int queued_ = 0, current_ = 0;
};

}  // namespace mso
