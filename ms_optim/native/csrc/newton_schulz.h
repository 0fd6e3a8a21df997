// The Newton-Schulz iteration on one matrix, in this thread's workspace.
//
// With X wide, a step is X <- Z·X, where Z = a·I + b·R + c·R² and R = X·Xᵀ. The Gram form takes
// several steps on the small matrices alone, by R <- Z·R·Z and Q <- Z·Q, and then X <- Q·X once.
// The standard form is the Gram form with a restart after every step.
#pragma once

#include <vector>

#include "matrices.h"

namespace mso {

// In the order of native/words.py's PRECISIONS.
enum class Precision { kFloat32, kBfloat16, kMindFormers };

struct Step {
  float a, b, c;
  bool restart;  // whether the Gram form goes back to X after this step
};

struct Iteration {
  Precision precision;
  std::vector<Step> steps;
};

// Where the caller puts the row-major matrix, before it calls `orthogonalize`.
float* reserve_matrix(Shape shape, const Iteration& iteration);

// Returns where in the workspace the result lies. `norm` is the matrix's Frobenius norm.
float* orthogonalize(float* x, Shape shape, double norm, const Iteration& iteration);

}  // namespace mso
