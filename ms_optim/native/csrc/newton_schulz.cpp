#include "newton_schulz.h"

#include <cmath>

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

}  // namespace

float* reserve_matrix(Shape shape, const Iteration& iteration) {
  return workspace().floats(choose(shape, iteration.precision).floats);
}

float* orthogonalize(float* x, Shape shape, double norm, const Iteration& iteration) {
  const auto& steps = iteration.steps;
  const Path path = choose(shape, iteration.precision).path;
  if (path == Path::kMindFormers) return iterate_as_mindformers(x, shape, steps);
  if (norm == 0) return x;
  const float scale = bring_into_range(x, shape.size(), norm);
  const bool rounds = iteration.precision == Precision::kBfloat16;
  switch (path) {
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

}  // namespace mso
