// Newton-Schulz on float32 products.
#pragma once

#include "gram_form.h"

namespace mso {

// In floats, with the matrix itself, which comes first.
Size float32_workspace(const Products& products, Shape shape);

// Orthogonalises scale · x, and returns where in the workspace the result lies. If it `rounds`, it
// rounds to bfloat16 what the tiles would: all but the small matrices' diagonals.
// `growth` is that of these steps and of any that follow them.
float* iterate_in_float32(const Products& products, float* x, Shape shape, float scale,
                          const std::vector<Step>& steps, bool rounds, double growth);

}  // namespace mso
