#include "newton_schulz.h"

#include <cmath>

#include "numbers.h"
#include "pool.h"
#include "tensors.h"
#include "tiles.h"

namespace mso {
namespace {

// Replaces each entry of a patch of `out` by change(entry, its place in `out`).
template <class Change>
void change_patch(float* out, Size stride, Patch patch, Change change) {
  vectorized([=] {
    for (Size row = patch.rows.begin; row < patch.rows.end; ++row) {
      const Size end = row * stride + patch.columns.end;
#pragma omp simd
      for (Size i = row * stride + patch.columns.begin; i < end; ++i) out[i] = change(out[i], i);
    }
  });
}

template <class Change>
void change_all(float* x, Size count, Change change) {
  parallel_for(ceil_div(count, kChunk), [&](Size index) {
    change_patch(x, 0, {{0, 1}, nth_range(index, kChunk, count)}, change);
  });
}

constexpr auto kRound = [](float value, Size) { return round_to_bfloat16(value); };

void gram(const float* x, Shape shape, float scale, float* out, const Finish& finish) {
  const Operand wide{x, shape.columns, shape.tall()};
  multiply_symmetric(shape.shorter(), shape.longer(), scale, wide, wide.t(), out, finish);
}

// out = scale · Q · X for a wide X, and scale · X · Qᵀ for a tall one.
void transform(Operand q, const float* x, Shape shape, float scale, float* out,
               const Finish& finish) {
  const Operand matrix{x, shape.columns};
  multiply(shape.rows, shape.columns, shape.shorter(), scale, shape.tall() ? matrix : q,
           shape.tall() ? q.t() : matrix, out, finish);
}

// In float32. For bfloat16 it rounds what the tiles would: all but the small matrices' diagonals.
float* iterate(float* x, Shape shape, float scale, const Iteration& iteration) {
  const Size n = shape.shorter();
  const bool rounds = iteration.precision == Precision::kBfloat16;
  float* next = x + shape.size();
  float *r = next + shape.size(), *q = r + n * n, *z = nullptr, *spare = nullptr;
  if (shape.suits_gram_form()) z = q + n * n, spare = z + n * n;

  const auto settle = [&](float* out, Patch patch, float on_diagonal) {
    const Range diagonal = patch.rows.begin == patch.columns.begin ? patch.rows : Range{0, 0};
    if (rounds) {
      for (Size i = patch.rows.begin; i < patch.rows.end; ++i) {
        const float kept = out[i * n + (diagonal.size() ? i : patch.columns.begin)];
        change_patch(out, n, {{i, i + 1}, patch.columns}, kRound);
        if (diagonal.size()) out[i * n + i] = kept;
      }
    }
    for (Size i = diagonal.begin; i < diagonal.end; ++i) out[i * n + i] += on_diagonal;
  };
  const auto product = [&](const float* a, const float* b, float* out) {
    multiply_symmetric(n, n, 1, {a, n}, {b, n}, out, [&](Patch patch) { settle(out, patch, 0); });
  };
  const auto polynomial = [&](Step step, float* out) {
    multiply_symmetric(n, n, 1, {r, n}, {r, n}, out, [&](Patch patch) {
      change_patch(out, n, patch,
                   [=](float square, Size i) { return step.b * r[i] + step.c * square; });
      settle(out, patch, step.a);
    });
  };

  if (rounds) change_all(x, shape.size(), kRound);
  bool fresh = true;
  for (const Step& step : iteration.steps) {
    if (fresh) {
      gram(x, shape, scale * scale, r, [&](Patch patch) { settle(r, patch, 0); });
      polynomial(step, q);
    } else {
      polynomial(step, z);
      product(z, q, spare);
      std::swap(q, spare);
    }
    const float* latest = fresh ? q : z;
    fresh = step.restart || !shape.suits_gram_form();
    if (!fresh) {
      product(latest, r, spare);
      product(spare, latest, r);
      continue;
    }
    const bool feeds_a_product = rounds && &step != &iteration.steps.back();
    // Q is symmetric, and the BLAS is quickest with no operand transposed.
    transform({q, n, shape.tall()}, x, shape, scale, next, [&](Patch patch) {
      if (feeds_a_product) change_patch(next, shape.columns, patch, kRound);
    });
    std::swap(x, next);
    scale = 1;
  }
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

  for (const Step step : iteration.steps) {
    gram(x, shape, 1, a, [&](Patch patch) { change_patch(a, n, patch, kRound); });
    change_all(next, n * n, [=](float, Size i) { return round(step.c * a[i]); });
    multiply(n, n, n, 1, {next, n}, {a, n}, b, [&](Patch patch) {
      change_patch(b, n, patch, [=](float square, Size i) {
        return round(round(step.b * a[i]) + round(square));
      });
    });
    transform({b, n}, x, shape, 1, next, [&](Patch patch) {
      change_patch(next, shape.columns, patch, [=](float product, Size i) {
        return round(round(step.a * x[i]) + round(product));
      });
    });
    std::swap(x, next);
  }
  return x;
}

bool uses_tiles(Shape shape, const Iteration& iteration) {
  // Thin matrices would be mostly padding.
  return iteration.precision == Precision::kBfloat16 && current_isa() >= Isa::kAvx512Bf16 &&
         tile_workspace(shape) <= 4 * shape.size();
}

}  // namespace

float* reserve_matrix(Shape shape, const Iteration& iteration) {
  if (uses_tiles(shape, iteration)) return workspace().floats(tile_workspace(shape));
  const Size small = shape.shorter() * shape.shorter();
  return workspace().floats(2 * shape.size() + (shape.suits_gram_form() ? 4 : 2) * small);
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
  return iterate(x, shape, scale, iteration);
}

}  // namespace mso
