#include "products.h"

#include <atomic>
#include <vector>

#include "pool.h"
#include "transpose.h"

namespace mso {
namespace {

// A smaller triangle is computed as a square: the BLAS would lose more than the half saves.
constexpr Size kSmallestTriangle = 96;
// Below this many multiplications, waking another thread costs more than it gives.
constexpr Size kSmallestTask = 1 << 24;
// The BLAS packs its operands anew for each patch, which narrow patches cannot repay.
constexpr Size kNarrowestPatch = 128;

std::atomic<Size> work{0};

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
             Size stride, const Finish& finish) {
  Size total = 0;
  for (Patch patch : patches) total += area(patch) * depth;
  count_work(2 * total);
  const auto one = [&](Size index) {
    const auto [rows, columns] = patches[index];
    gemm(rows.size(), columns.size(), depth, scale, a.from_row(rows.begin),
         b.from_column(columns.begin), out + rows.begin * stride + columns.begin, stride);
    if (finish) finish(patches[index]);
  };
  if (total <= kSmallestTask) {
    for (std::size_t index = 0; index < patches.size(); ++index) one(index);
    return;
  }
  std::stable_sort(patches.begin(), patches.end(),
                   [](Patch x, Patch y) { return area(x) > area(y); });
  parallel_for(patches.size(), one);
}

}  // namespace

void multiply(Size rows, Size columns, Size depth, float scale, Operand a, Operand b, float* out,
              const Finish& finish) {
  std::vector<Patch> patches;
  cut_rectangle({{0, rows}, {0, columns}}, share_of(rows * columns, depth), patches);
  compute(patches, depth, scale, a, b, out, columns, finish);
}

void multiply_symmetric(Size size, Size depth, float scale, Operand a, Operand b, float* out,
                        const Finish& finish) {
  std::vector<Patch> patches;
  cut_triangle({0, size}, share_of(size * size / 2, depth), patches);
  compute(patches, depth, scale, a, b, out, size, [&](Patch patch) {
    if (finish) finish(patch);
    const auto [rows, columns] = patch;
    if (rows.begin == columns.begin) return;
    transpose(out + rows.begin * size + columns.begin, size, rows.size(), columns.size(),
              out + columns.begin * size + rows.begin, size);
  });
}

void count_work(Size operations) { work.fetch_add(operations, std::memory_order_relaxed); }
Size take_work() { return work.exchange(0); }

}  // namespace mso
