#include "newton_schulz.h"

#include <cmath>

#include "numbers.h"
#include "panels.h"
#include "pool.h"
#include "products.h"
#include "tensors.h"
#include "tiles.h"

namespace mso {
namespace {

// Replaces each entry of a part of `out` by change(entry, its place in `out`).
template <class Change>
void change_part(float* out, Part part, Change change) {
  if (part.columns == part.stride) part.columns *= part.rows, part.rows = 1;
  vectorized([=] {
    for (Size row = 0; row < part.rows; ++row) {
      const Size begin = part.offset + row * part.stride;
#pragma omp simd
      for (Size i = begin; i < begin + part.columns; ++i) out[i] = change(out[i], i);
    }
  });
}

template <class Change>
void change_all(float* x, Size count, Change change) {
  parallel_for(ceil_div(count, kChunk), [&](Size index) {
    const Range chunk = nth_range(index, kChunk, count);
    change_part(x, {chunk.begin, 1, chunk.size(), 0, false}, change);
  });
}

constexpr auto kRound = [](float value, Size) { return round_to_bfloat16(value); };

// Rounds all but the diagonal, if it is to round at all, and adds a number to the diagonal.
void settle(float* out, Part part, bool rounds, float added) {
  if (!part.on_diagonal) return rounds ? change_part(out, part, kRound) : void();
  for (Size row = 0; row < part.rows; ++row) {
    const Size begin = part.offset + row * part.stride;
    const float diagonal = out[begin + row] + added;
    if (rounds) change_part(out, {begin, 1, part.columns, 0, false}, kRound);
    out[begin + row] = diagonal;
  }
}

// The workspace holds X, the next X, Q, and for the Gram form a spare. R and Z lie in the next X:
// they are done with before that is written.
struct Layout {
  Layout(const Products& products, Shape shape)
      : small(products.small()),
        count(shape.suits_gram_form() ? 2 : 1),
        large(std::max(products.large(), count * small)) {}
  Size floats() const { return 2 * large + count * small; }
  Size small, count, large;
};

// In float32. For bfloat16 it rounds what the tiles would: all but the small matrices' diagonals.
float* iterate(const Products& products, float* x, Shape shape, float scale,
               const Iteration& iteration) {
  const bool rounds = iteration.precision == Precision::kBfloat16;
  const Layout layout(products, shape);
  float *next = x + layout.large, *q = next + layout.large, *spare = q + layout.small;

  const auto product = [&](const float* a, const float* b, float* out) {
    products.symmetric(a, b, out, [&](Part part) { settle(out, part, rounds, 0); });
  };
  const auto polynomial = [&](Step step, const float* r, float* out) {
    products.symmetric(r, r, out, [&](Part part) {
      change_part(out, part, [=](float square, Size i) { return step.b * r[i] + step.c * square; });
      settle(out, part, rounds, step.a);
    });
  };

  if (rounds) change_all(x, shape.size(), kRound);
  products.pack(x, next);
  bool fresh = true;
  for (const Step& step : iteration.steps) {
    float *r = next, *z = fresh ? q : next + layout.small;
    if (fresh) products.gram(x, scale * scale, r, [&](Part part) { settle(r, part, rounds, 0); });
    polynomial(step, r, z);
    if (!fresh) {
      product(z, q, spare);
      std::swap(q, spare);
    }
    fresh = step.restart || !shape.suits_gram_form();
    if (!fresh) {
      product(z, r, spare);
      product(spare, z, r);
      continue;
    }
    const bool feeds_a_product = rounds && &step != &iteration.steps.back();
    products.transform(q, x, scale, next, [&](Part part) {
      if (feeds_a_product) change_part(next, part, kRound);
    });
    std::swap(x, next);
    scale = 1;
  }
  products.unpack(x, next);
  return x;
}

// Rounds to bfloat16 wherever MindFormers does on Ascend.
float* iterate_as_mindformers(float* x, Shape shape, const Iteration& iteration) {
  constexpr auto round = [](float value) { return round_to_bfloat16(value); };
  const Size n = shape.shorter(), size = shape.size();
  float* next = x + size;
  float *a = next + size, *b = a + n * n;

  change_all(x, size, kRound);
  const double squares = parallel_sum(ceil_div(size, kChunk), [&](Size index) {
    return vectorized([=, range = nth_range(index, kChunk, size)] {
      double sum = 0;
#pragma omp simd reduction(+ : sum)
      for (Size i = range.begin; i < range.end; ++i) sum += round(x[i] * x[i]);
      return sum;
    });
  });
  const float norm = round(round(std::sqrt(round(squares))) + 1e-7f);
  change_all(x, size, [=](float value, Size) { return round(value / norm); });

  const BlasProducts products(shape);
  for (const Step step : iteration.steps) {
    products.gram(x, 1, a, [&](Part part) { change_part(a, part, kRound); });
    change_all(next, n * n, [=](float, Size i) { return round(step.c * a[i]); });
    products.general(next, a, b, [&](Part part) {
      change_part(b, part, [=](float square, Size i) {
        return round(round(step.b * a[i]) + round(square));
      });
    });
    products.transform(Operand{b, n}, x, 1, next, [&](Part part) {
      change_part(next, part, [=](float product, Size i) {
        return round(round(step.a * x[i]) + round(product));
      });
    });
    std::swap(x, next);
  }
  return x;
}

// Thin matrices would be mostly padding, so they go to the BLAS.
constexpr Size kMostWorkspace = 4;

bool uses_tiles(Shape shape, const Iteration& iteration) {
  return iteration.precision == Precision::kBfloat16 && current_isa() >= Isa::kAvx512Bf16 &&
         tile_workspace(shape) <= kMostWorkspace * shape.size();
}

bool uses_panels(Shape shape) {
  return has_panels() &&
         Layout(PanelProducts(shape), shape).floats() <= kMostWorkspace * shape.size();
}

Size workspace_floats(Shape shape, const Iteration& iteration) {
  if (iteration.precision == Precision::kMindFormers) {
    return 2 * (shape.size() + shape.shorter() * shape.shorter());
  }
  if (uses_tiles(shape, iteration)) return tile_workspace(shape);
  if (uses_panels(shape)) return Layout(PanelProducts(shape), shape).floats();
  return Layout(BlasProducts(shape), shape).floats();
}

}  // namespace

float* reserve_matrix(Shape shape, const Iteration& iteration) {
  return workspace().floats(workspace_floats(shape, iteration));
}

float* orthogonalize(float* x, Shape shape, double norm, const Iteration& iteration) {
  if (iteration.precision == Precision::kMindFormers) {
    return iterate_as_mindformers(x, shape, iteration);
  }
  if (norm == 0) return x;
  // The division by the norm rides on the first products, unless their squares could leave
  // float32's range. A power of two changes no digit.
  if (std::isfinite(norm) && (norm < 0x1p-30 || norm > 0x1p30)) {
    const double factor = std::ldexp(1.0, -std::ilogb(norm));
    change_all(x, shape.size(),
               [=](float value, Size) { return static_cast<float>(value * factor); });
    norm *= factor;
  }
  const float scale = std::isfinite(norm) ? 1 / norm : NAN;
  if (uses_tiles(shape, iteration)) return iterate_on_tiles(x, shape, scale, iteration);
  if (uses_panels(shape)) return iterate(PanelProducts(shape), x, shape, scale, iteration);
  return iterate(BlasProducts(shape), x, shape, scale, iteration);
}

}  // namespace mso
