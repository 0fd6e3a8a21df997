// Newton-Schulz in bfloat16, on processors with AVX512-BF16 or AMX.
//
// No BLAS serves here: oneDNN's bfloat16 product packs both operands on every call and leaves
// float32 results to be converted in another pass, which on AMX costs more than the product.
// Here each result block goes straight from its sums into the forms that the next product reads.
#pragma once

#include "gram_form.h"

namespace mso {

// In floats, with the matrix itself, which comes first.
Size tile_workspace(Shape shape);

// Orthogonalises scale · x in place. The Gram form takes at most two steps between restarts.
float* iterate_on_tiles(float* x, Shape shape, float scale, const std::vector<Step>& steps);

}  // namespace mso
