// The order of the iteration's products, whatever their precision and their layout in memory.
//
// With X wide, a step is X <- Z·X, where Z = a·I + b·R + c·R² and R = X·Xᵀ. The Gram form takes a
// stretch of steps on the small matrices alone, by R <- Z·R·Z and Q <- Z·Q, and then X <- Q·X once.
// The standard form is the Gram form with stretches of one step.
#pragma once

#include <cmath>
#include <vector>

#include "matrices.h"

namespace mso {

struct Step {
  float a, b, c;
  bool restart;  // whether the Gram form goes back to X after this step
};

// A step's rounding errors grow by the a's of all that follow it. Jordan's five make 485.
constexpr double kLargeGrowth = 1000;
inline double growth(const std::vector<Step>& steps) {
  double product = 1;
  for (const Step& step : steps) product *= std::abs(step.a);
  return product;
}

constexpr Step kPlainProduct{0, 0, 1, false};
constexpr int kLongestStretch = 3;

// X and the small matrices, which are square and symmetric and are named by their slots. Stretches
// of k steps use slots 0 to k. Only slot 0 need outlast the start of `transform`.
class Operands {
 public:
  virtual ~Operands() = default;

  // out = X · Xᵀ
  virtual void gram(int out) = 0;
  // out = a·I + b·U + c·U·V, for two that commute. With c = 0 nothing is multiplied.
  virtual void combine(int u, int v, Step step, int out) = 0;
  // X <- slot 0 · X. The `last` leaves X row-major, in float32.
  virtual void transform(bool last) = 0;
};

// Restarts where the steps say so, and after `longest` steps at the latest.
void take_steps(Operands& operands, const std::vector<Step>& steps, int longest);

// A thread's workspace is at most this many times its matrix.
constexpr Size kMostWorkspace = 4;

// The longest stretch, up to `longest`, whose `workspace(stretch)` floats are within that limit.
template <class Workspace>
int choose_stretch(Shape shape, int longest, const Workspace& workspace) {
  // A square matrix takes as many operations in either form, and the standard one rounds less.
  if (16 * shape.longer() <= 17 * shape.shorter()) return 1;
  while (longest > 1 && workspace(longest) > kMostWorkspace * shape.size()) --longest;
  return longest;
}

}  // namespace mso
