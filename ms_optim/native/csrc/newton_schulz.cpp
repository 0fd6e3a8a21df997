#include "newton_schulz.h"

#include <cmath>
#include <cstring>

#include "elementwise.h"
#include "float32.h"
#include "int16.h"
#include "mindformers.h"
#include "panels.h"
#include "pool.h"
#include "products.h"
#include "tiles.h"

namespace mso {
namespace {

// Elsewhere, integer products are no quicker than the BLAS's float32, which is more accurate.
#ifdef __x86_64__
constexpr bool kHasInt16 = true;
#else
constexpr bool kHasInt16 = false;
#endif

enum class Path { kMindFormers, kTiles, kInt16, kPanels, kBlas };

struct Choice {
  Path path;
  Size floats;  // of workspace
};

// A thin matrix would be mostly padding in our own kernels, so it goes to the BLAS.
Choice choose(Shape shape, Precision precision) {
  const Size limit = kMostWorkspace * shape.size();
  if (precision == Precision::kMindFormers) {
    return {Path::kMindFormers, mindformers_workspace(shape)};
  }
  if (precision == Precision::kBfloat16 && current_isa() >= Isa::kAvx512Bf16) {
    if (const Size floats = tile_workspace(shape); floats <= limit) return {Path::kTiles, floats};
  }
  if (precision == Precision::kInt16 && kHasInt16) {
    if (const Size floats = int16_workspace(shape); floats <= limit) return {Path::kInt16, floats};
  }
  if (has_panels()) {
    const Size floats = float32_workspace(PanelProducts(shape), shape);
    if (floats <= limit) return {Path::kPanels, floats};
  }
  return {Path::kBlas, float32_workspace(BlasProducts(shape), shape)};
}

// The division by the norm rides on the first products, unless their squares could leave float32's
// range. Returns what is left to multiply by. A power of two changes no digit.
float bring_into_range(float* x, Size count, double norm) {
  if (!std::isfinite(norm)) return NAN;
  if (norm >= 0x1p-30 && norm <= 0x1p30) return 1 / norm;
  const double factor = std::ldexp(1.0, -std::ilogb(norm));
  change_all(x, count, [=](float value, Size) { return static_cast<float>(value * factor); });
  return 1 / (norm * factor);
}

// The first stretches of a long iteration, which int16 leaves to float32.
Size steps_before_int16(const Iteration& iteration) {
  if (iteration.precision != Precision::kInt16) return 0;
  const auto& steps = iteration.steps;
  Size first = steps.size();
  double growth = 1;
  for (Size index = first - 1; index >= 0; --index) {
    if ((growth *= std::abs(steps[index].a)) > kLargeGrowth) break;
    if (index == 0 || steps[index - 1].restart) first = index;
  }
  return first;
}

float* iterate(float* x, Shape shape, float scale, const std::vector<Step>& steps,
               Precision precision) {
  const bool rounds = precision == Precision::kBfloat16;
  switch (choose(shape, precision).path) {
    case Path::kTiles:
      return iterate_on_tiles(x, shape, scale, steps);
    case Path::kInt16:
      return iterate_in_int16(x, shape, scale, steps);
    case Path::kPanels:
      return iterate_in_float32(PanelProducts(shape), x, shape, scale, steps, rounds);
    default:
      return iterate_in_float32(BlasProducts(shape), x, shape, scale, steps, rounds);
  }
}

}  // namespace

float* reserve_matrix(Shape shape, const Iteration& iteration) {
  const Size before = steps_before_int16(iteration) ? choose(shape, Precision::kFloat32).floats : 0;
  return workspace().floats(std::max(before, choose(shape, iteration.precision).floats));
}

float* orthogonalize(float* x, Shape shape, double norm, const Iteration& iteration) {
  const auto& [precision, steps] = iteration;
  if (precision == Precision::kMindFormers) return iterate_as_mindformers(x, shape, steps);
  if (norm == 0) return x;
  const float scale = bring_into_range(x, shape.size(), norm);
  const auto rest = steps.begin() + steps_before_int16(iteration);
  if (rest == steps.begin()) return iterate(x, shape, scale, steps, precision);
  float* result = iterate(x, shape, scale, {steps.begin(), rest}, Precision::kFloat32);
  if (rest == steps.end()) return result;
  std::memmove(x, result, shape.size() * sizeof *x);
  return iterate(x, shape, 1, {rest, steps.end()}, precision);
}

}  // namespace mso
