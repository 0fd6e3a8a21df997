// The Newton-Schulz iteration on one matrix, in this thread's workspace.
#pragma once

#include <vector>

#include "gram_form.h"

namespace mso {

MSO_SHARED_ENUM(Precision, kFloat32, kBfloat16, kMindFormers, kInt16);

struct Iteration {
  Precision precision;
  std::vector<Step> steps;  // the last ends with a restart
};

// Where the caller puts the row-major matrix, before it calls `orthogonalize`.
float* reserve_matrix(Shape shape, const Iteration& iteration);

// Returns where in the workspace the result lies. `norm` is the matrix's Frobenius norm.
float* orthogonalize(float* x, Shape shape, double norm, const Iteration& iteration);

}  // namespace mso
