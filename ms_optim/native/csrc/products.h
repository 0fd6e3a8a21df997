// Float32 products, cut into patches for the threads. The cut depends on the shape and the number
// of threads alone, so the bits do not depend on who takes which patch.
#pragma once

#include <functional>

#include "blas.h"

namespace mso {

struct Patch {
  Range rows, columns;
};

// Called on each patch of the result while it is still in the cache. May be empty.
using Finish = std::function<void(Patch)>;

// out = scale · a · b, dense and row-major.
void multiply(Size rows, Size columns, Size depth, float scale, Operand a, Operand b, float* out,
              const Finish& finish);

// The same for a result that is known to be symmetric: half is computed, finished and mirrored.
void multiply_symmetric(Size size, Size depth, float scale, Operand a, Operand b, float* out,
                        const Finish& finish);

// The floating-point operations of all products since the last `take_work`.
void count_work(Size operations);
Size take_work();

}  // namespace mso
