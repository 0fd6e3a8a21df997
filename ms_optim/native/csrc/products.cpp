#include "products.h"

#include <vector>

#include "cholesky.h"
#include "pool.h"
#include "transpose.h"

namespace mso {
namespace {

// A smaller triangle is computed as a square: the BLAS would lose more than the half saves.
constexpr Size kSmallestTriangle = 96;
// The BLAS packs its operands anew for each patch, which narrow patches cannot repay.
constexpr Size kNarrowestPatch = 128;

Size area(Patch patch) { return patch.rows.size() * patch.columns.size(); }

Size middle(Range range) { return range.begin + ceil_div(range.size(), 32) * 16; }

void cut_rectangle(Patch patch, Size largest, std::vector<Patch>& patches) {
  const auto [rows, columns] = patch;
  if (area(patch) <= largest || std::max(rows.size(), columns.size()) < 2 * kNarrowestPatch) {
    patches.push_back(patch);
  } else if (rows.size() >= columns.size()) {
    cut_rectangle({{rows.begin, middle(rows)}, columns}, largest, patches);
    cut_rectangle({{middle(rows), rows.end}, columns}, largest, patches);
  } else {
    cut_rectangle({rows, {columns.begin, middle(columns)}}, largest, patches);
    cut_rectangle({rows, {middle(columns), columns.end}}, largest, patches);
  }
}

void cut_triangle(Range range, Size largest, std::vector<Patch>& patches) {
  if (range.size() <= kSmallestTriangle) return patches.push_back({range, range});
  const Range first{range.begin, middle(range)}, second{first.end, range.end};
  cut_rectangle({second, first}, largest, patches);
  cut_triangle(first, largest, patches);
  cut_triangle(second, largest, patches);
}

// One thread's share of `total` entries of the result, with room for uneven halves.
Size share_of(Size total, Size depth) {
  return std::max(total / thread_count() * 9 / 8, kSmallestTask / depth);
}

void compute(std::vector<Patch>& patches, Size depth, float scale, Operand a, Operand b, float* out,
             Size stride, const std::function<void(Patch)>& epilogue, float kept = 0) {
  Size total = 0;
  for (Patch patch : patches) total += area(patch) * depth;
  count_work(2 * total);
  const auto one = [&](Size index) {
    const auto [rows, columns] = patches[index];
    gemm(rows.size(), columns.size(), depth, scale, a.from_row(rows.begin),
         b.from_column(columns.begin), out + rows.begin * stride + columns.begin, stride, kept);
    epilogue(patches[index]);
  };
  if (total <= kSmallestTask) {
    for (std::size_t index = 0; index < patches.size(); ++index) one(index);
    return;
  }
  std::stable_sort(patches.begin(), patches.end(),
                   [](Patch x, Patch y) { return area(x) > area(y); });
  parallel_for(patches.size(), one);
}

Part part_of(Patch patch, Size stride, bool symmetric) {
  const auto [rows, columns] = patch;
  return {rows.begin * stride + columns.begin, rows.size(), columns.size(), stride,
          symmetric && rows.begin == columns.begin};
}

// out = scale · a · b
void multiply(Shape shape, Size depth, float scale, Operand a, Operand b, float* out,
              const Epilogue& epilogue) {
  std::vector<Patch> patches;
  cut_rectangle({{0, shape.rows}, {0, shape.columns}}, share_of(shape.size(), depth), patches);
  compute(patches, depth, scale, a, b, out, shape.columns,
          [&](Patch patch) { epilogue(part_of(patch, shape.columns, false)); });
}

void multiply_symmetric(Size size, Size depth, float scale, Operand a, Operand b, float* out,
                        const Epilogue& epilogue, float kept = 0) {
  std::vector<Patch> patches;
  cut_triangle({0, size}, share_of(size * size / 2, depth), patches);
  compute(
      patches, depth, scale, a, b, out, size,
      [&](Patch patch) {
        const Part part = part_of(patch, size, true);
        epilogue(part);
        if (part.on_diagonal) return;
        transpose(out + part.offset, size, part.rows, part.columns,
                  out + patch.columns.begin * size + patch.rows.begin, size);
      },
      kept);
}

}  // namespace

void BlasProducts::gram(const float* x, Segment segment, float scale, float* out,
                        const Epilogue& epilogue) const {
  const Range terms = segment.of(shape_.longer());
  const Operand wide = Operand{x, shape_.columns, shape_.tall()}.from_column(terms.begin);
  multiply_symmetric(n_, terms.size(), scale, wide, wide.t(), out, epilogue);
}

void BlasProducts::symmetric(const float* a, const float* b, float* out,
                             const Epilogue& epilogue) const {
  multiply_symmetric(n_, n_, 1, {a, n_}, {b, n_}, out, epilogue);
}

void BlasProducts::general(const float* a, const float* b, float* out,
                           const Epilogue& epilogue) const {
  multiply({n_, n_}, n_, 1, {a, n_}, {b, n_}, out, epilogue);
}

// By the sweeps of cholesky.h. Each leaves both halves of A, so only the first needs a mirror.
void BlasProducts::invert(float* a, float* v) const {
  for (Size index = 0; index * kLargestPivot < n_; ++index) {
    const Range pivot = nth_range(index, kLargestPivot, n_);
    const Size size = pivot.size();
    float w[kLargestPivot * kLargestPivot], *rows = a + pivot.begin * n_;
    negated_inverse_factor(rows + pivot.begin, n_, size, w);
    const Operand panel = index ? Operand{rows, n_} : Operand{a, n_, true};
    gemm(size, n_, size, -1, {w, size}, panel, v, n_);
    count_work(2 * size * size * n_);
    copy_rows(w, size, size, size, v + pivot.begin, n_);
    std::fill_n(rows, size * n_, 0.0f);
    for (Size row = 0; row < n_; ++row) std::fill_n(a + row * n_ + pivot.begin, size, 0.0f);
    multiply_symmetric(n_, size, -1, {v, n_, true}, {v, n_}, a, [](Part) {}, 1);
  }
}

void BlasProducts::transform(const float* q, const float* x, float scale, float* out,
                             const Epilogue& epilogue) const {
  // Q is symmetric, and the BLAS is quickest with no operand transposed.
  transform(Operand{q, n_, shape_.tall()}, x, scale, out, epilogue);
}

// A tall X stays as it lies, and the product is X · Qᵀ.
void BlasProducts::transform(Operand q, const float* x, float scale, float* out,
                             const Epilogue& epilogue) const {
  const Operand matrix{x, shape_.columns};
  const bool tall = shape_.tall();
  multiply(shape_, n_, scale, tall ? matrix : q, tall ? q.t() : matrix, out, epilogue);
}

}  // namespace mso
