// Inverting a symmetric positive definite matrix A by Cholesky sweeps, in n³ operations.
//
// A sweep takes some pivot rows P, with A[P, P] = L·Lᵀ and W = L⁻¹:
//
//   V = W·A[P, :], but V[:, P] = -W;   rows and columns P of A are cleared;   A <- A - Vᵀ·V
//
// Once every row has been a pivot, A is minus its inverse. These are the operations of factoring,
// inverting the factor and multiplying it out, merged so that nearly all are in symmetric products.
#pragma once

#include "common.h"

namespace mso {

constexpr Size kLargestPivot = 32;

// Writes -W, row-major and `size` wide, for the pivot block `a`. It reads the lower triangle.
//
// No eigenvalue of A may be below 1. No exact pivot is then below 1 either, and one that rounding
// has taken far below is raised, so that this cannot fail.
void negated_inverse_factor(const float* a, Size stride, Size size, float* out);

}  // namespace mso
