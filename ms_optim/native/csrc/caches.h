// The sizes of one core's caches, from which the float32 products take those of their blocks.
#pragma once

#include "common.h"

namespace mso {

// In bytes.
struct Caches {
  Size level1 = 32 << 10, level2 = 1 << 20;
};

inline Caches caches;

}  // namespace mso
