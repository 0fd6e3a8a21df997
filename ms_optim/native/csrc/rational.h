// One rational step and one quintic. newton_schulz/rational.py has the equations.
#pragma once

#include "matrices.h"

namespace mso {

struct Rational {
  float c, alpha, beta;
  float q0, q1, q2;
};

// R's rounding errors come out 959 times as large, so a longer sum is taken in segments.
constexpr Size kLongestSum = 1 << 15;

// Writes R = X·Xᵀ, or at least what its epilogue gets to see.
using Gram = std::function<void(float* out, const Epilogue& epilogue)>;

// Leaves in `q` the small matrix for which Q·X is the result. `spare` holds two more.
void rational_multiplier(const Products& products, const Rational& map, const Gram& gram, float* q,
                         float* spare);

// In floats, with the matrix itself, which comes first.
Size rational_workspace(const Products& products);

// Orthogonalises scale · x, and returns where in the workspace the result lies.
float* rational_in_float32(const Products& products, float* x, Shape shape, float scale,
                           const Rational& map);

}  // namespace mso
