#include "panels.h"

#include <vector>

#include "pool.h"
#include "transpose.h"

#ifdef MSO_X86
#include "panel_kernels.h"
#endif

namespace mso {
namespace {

// In floats. A panel stays in the level-1 cache, and a task's part of a band in the level-2 cache.
constexpr Size kTallestBand = 192, kWidestTask = 384;
// In floats. The least that is worth a task, if it is only copied or scaled.
constexpr Size kMovedTogether = 1 << 18;

bool allowed = true;

// Calls compute(patch) on patches that cover a matrix, or its lower half. Each is in one band.
template <class Compute>
void share(const Grid& grid, Size side, Size depth, bool lower, const Compute& compute) {
  const Size blocks = lower ? grid.rows * (grid.rows + 1) / 2 : grid.rows * grid.columns;
  const Size multiplications = blocks * depth * grid.block * side;
  const Size mirrored = lower ? grid.rows * depth * grid.block * side / 4 : 0;
  count_work(2 * (multiplications - mirrored));
  const bool shared = multiplications > kSmallestTask;
  const Size even = shared ? ceil_div(blocks, 2 * thread_count() * grid.height) : grid.columns;
  const Size width = std::min(even, kWidestTask / side);
  std::vector<Patch> patches;
  for (Size index = grid.bands() - 1; index >= 0; --index) {
    const Size end = lower ? grid.band(index).end : grid.columns;
    for (Size group = 0; group * width < end; ++group) {
      patches.push_back({grid.band(index), nth_range(group, width, end)});
    }
  }
  if (shared) return parallel_for(patches.size(), [&](Size index) { compute(patches[index]); });
  for (Patch patch : patches) compute(patch);
}

}  // namespace

bool has_panels() { return allowed && current_isa() >= Isa::kAvx2; }
void use_panels(bool value) { allowed = value; }

PanelProducts::PanelProducts(Shape shape)
    : shape_(shape),
      side_(current_isa() >= Isa::kAvx512 ? 32 : 16),
      m_(ceil_div(shape.longer(), side_)),
      n_(ceil_div(shape.shorter(), side_)) {}

// X is kept tall, whichever way the caller's lies, and is padded with zeros.
Grid PanelProducts::grid(Size rows) const {
  return Grid::in_bands(rows, n_, kTallestBand / side_, side_ * side_);
}

// Calls visit(offset when row-major, offset when packed, shape when row-major) on X's blocks.
void PanelProducts::for_blocks(const std::function<void(Size, Size, Shape)>& visit) const {
  const Grid packed = grid(m_);
  const Size down = ceil_div(shape_.rows, side_), across = ceil_div(shape_.columns, side_);
  const Size together = ceil_div(kMovedTogether, across * packed.block);
  parallel_for(ceil_div(down, together), [&](Size index) {
    const Range some = nth_range(index, together, down);
    for (Size i = some.begin; i < some.end; ++i) {
      for (Size j = 0; j < across; ++j) {
        visit(
            (i * shape_.columns + j) * side_, shape_.tall() ? packed.at(i, j) : packed.at(j, i),
            {nth_range(i, side_, shape_.rows).size(), nth_range(j, side_, shape_.columns).size()});
      }
    }
  });
}

void PanelProducts::pack(float*& x, float*& spare) const {
  const auto move = shape_.tall() ? copy_rows : transpose;
  for_blocks([&](Size plain, Size packed, Shape part) {
    if (part.size() < side_ * side_) std::fill_n(spare + packed, side_ * side_, 0.0f);
    move(x + plain, shape_.columns, part.rows, part.columns, spare + packed, side_);
  });
  std::swap(x, spare);
}

void PanelProducts::unpack(float*& x, float*& spare) const {
  for_blocks([&](Size plain, Size packed, Shape part) {
    if (shape_.tall()) {
      copy_rows(x + packed, side_, part.rows, part.columns, spare + plain, shape_.columns);
    } else {
      transpose(x + packed, side_, part.columns, part.rows, spare + plain, shape_.columns);
    }
  });
  std::swap(x, spare);
}

void PanelProducts::for_parts(const Epilogue& visit) const {
  const Grid square = grid(n_);
  const Size together = ceil_div(kMovedTogether, n_ * square.block);
  parallel_for(ceil_div(n_, together), [&](Size index) {
    const Range rows = nth_range(index, together, n_);
    for (Size j = 0; j < n_; ++j) {
      for (Size i = rows.begin; i < rows.end; ++i)
        visit({square.at(i, j), side_, side_, side_, i == j});
    }
  });
}

void PanelProducts::gram(const float* x, float scale, float* out, const Epilogue& epilogue) const {
  lower_half(x, x, m_, scale, out, epilogue);
}

void PanelProducts::symmetric(const float* a, const float* b, float* out,
                              const Epilogue& epilogue) const {
  lower_half(a, b, n_, 1, out, epilogue);
}

#ifdef MSO_X86

namespace {

// Block `index` of the right factor's panel that a task takes after column `j` of this pass.
void prefetch_panel(Prefetcher& ahead, const float* right, const Grid& grid, Size pass,
                    Range columns, Size j, Size index) {
  if (++j == columns.end) j = columns.begin, ++pass;
  const Range k = grid.band(pass);
  if (index < k.size()) ahead.add(right + grid.at(k, k.begin + index, j), grid.block);
}

}  // namespace

// out = scale · Aᵀ · B, where both have `depth` rows of blocks.
void PanelProducts::lower_half(const float* a, const float* b, Size depth, float scale, float* out,
                               const Epilogue& epilogue) const {
  const Grid factors = grid(depth), result = grid(n_);
  share(result, side_, depth, true, [&](Patch patch) {
    const auto [rows, columns] = patch;
    for (Size pass = 0; pass < factors.bands(); ++pass) {
      const Range k = factors.band(pass);
      const bool last = k.end == depth;
      for (Size j = columns.begin; j < columns.end; ++j) {
        for (Size i = std::max(j, rows.begin); i < rows.end; ++i) {
          const Size place = result.at(rows, i, j), mirror = result.at(j, i);
          Prefetcher ahead;
          if (large() >= kSmallestPrefetched) {
            if (pass == 0) ahead.add(out + place, result.block);
            prefetch_panel(ahead, b, factors, pass, columns, j, i - rows.begin);
            if (last) {
              ahead.add(out + mirror, result.block);
            } else if (const Range next = factors.band(pass + 1); j - columns.begin < next.size()) {
              ahead.add(a + factors.at(next, next.begin + j - columns.begin, i), factors.block);
            }
          }
          multiply_strips<true>({a + factors.at(k, k.begin, i), b + factors.at(k, k.begin, j),
                                 k.size(), factors.block, scale, pass > 0, i == j, out + place,
                                 ahead});
          if (!last) continue;
          if (i == j) mirror_quarter(out + place, side_);
          epilogue({place, side_, side_, side_, i == j});
          if (i != j) transpose(out + place, side_, side_, side_, out + mirror, side_);
        }
      }
    }
  });
}

// With X kept tall, this is X · Q.
void PanelProducts::transform(const float* q, const float* x, float scale, float* out,
                              const Epilogue& epilogue) const {
  const Grid tall = grid(m_), square = grid(n_);
  share(tall, side_, n_, false, [&](Patch patch) {
    const auto [rows, columns] = patch;
    for (Size pass = 0; pass < square.bands(); ++pass) {
      const Range k = square.band(pass);
      for (Size j = columns.begin; j < columns.end; ++j) {
        for (Size i = rows.begin; i < rows.end; ++i) {
          const Size place = tall.at(rows, i, j), next = k.end + j - columns.begin;
          Prefetcher ahead;
          if (large() >= kSmallestPrefetched) {
            if (pass == 0) ahead.add(out + place, tall.block);
            prefetch_panel(ahead, q, square, pass, columns, j, i - rows.begin);
            if (next < std::min(n_, k.end + k.size()))
              ahead.add(x + tall.at(rows, i, next), tall.block);
          }
          multiply_strips<false>({x + tall.at(rows, i, k.begin), q + square.at(k, k.begin, j),
                                  k.size(), rows.size() * tall.block, scale, pass > 0, false,
                                  out + place, ahead});
          if (k.end == n_) epilogue({place, side_, side_, side_, false});
        }
      }
    }
  });
}

#else  // `has_panels` is then never true

void PanelProducts::lower_half(const float*, const float*, Size, float, float*,
                               const Epilogue&) const {}
void PanelProducts::transform(const float*, const float*, float, float*, const Epilogue&) const {}

#endif

}  // namespace mso
