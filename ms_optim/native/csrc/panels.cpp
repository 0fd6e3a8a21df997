#include "panels.h"

#include "block_rows.h"
#include "patches.h"

namespace mso {
namespace {

// In floats. The least that is worth a task, if it is only copied or scaled.
constexpr Size kMovedTogether = 1 << 18;
// In floats. A longer sum would round more, and be no quicker.
constexpr Size kTallestBand = 256;

bool allowed = true;

Earlier earlier(Size pass) { return pass > 0 ? Earlier::kAddedLast : Earlier::kDropped; }

}  // namespace

bool has_panels() { return allowed && current_isa() >= Isa::kAvx2; }
void use_panels(bool value) { allowed = value; }

PanelProducts::PanelProducts(Shape shape)
    : shape_(shape),
      side_(current_isa() >= Isa::kAvx512 ? 32 : 16),
      m_(ceil_div(shape.longer(), side_)),
      n_(ceil_div(shape.shorter(), side_)) {}

// X is kept tall, whichever way the caller's lies, and is padded with zeros. A panel of each factor
// fits in three quarters of the level-1 cache. In all of it, one would evict the other.
Grid PanelProducts::grid(Size rows) const {
  const Size block = side_ * side_, fitting = caches.level1 * 3 / 8 / (block * Size{sizeof(float)});
  return Grid::in_bands(rows, n_, std::clamp<Size>(fitting, 1, kTallestBand / side_), block);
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

void PanelProducts::gram(const float* x, Segment segment, float scale, float* out,
                         const Epilogue& epilogue) const {
  lower_half(x, x, m_, segment, scale, out, epilogue);
}

void PanelProducts::symmetric(const float* a, const float* b, float* out,
                              const Epilogue& epilogue) const {
  lower_half(a, b, n_, {}, 1, out, epilogue);
}

// out = scale · Aᵀ · B, where both have `depth` rows of blocks.
void PanelProducts::lower_half(const float* a, const float* b, Size depth, Segment segment,
                               float scale, float* out, const Epilogue& epilogue) const {
  const Grid factors = grid(depth), result = grid(n_);
  const Range bands = segment.of(factors.bands());
  const auto band = [&](Size pass) { return factors.band(bands.begin + pass); };
  const auto needs = [&](Patch patch, Size pass, Lookahead& ahead) {
    const auto [rows, columns] = patch;
    if (a != b || rows.begin > columns.begin) ahead.add(b, factors, {band(pass), columns});
    ahead.add(a, factors, {band(pass), rows});
  };
  const auto multiply = [&](Size i, Size j, Size pass, Lookahead& ahead) {
    const Range k = band(pass);
    const Size place = result.at(i, j);
    const bool last = pass + 1 == bands.size();
    float* mirror = last ? out + result.at(j, i) : nullptr;
    if (last || pass == 0) ahead.first(last ? mirror : out + place);
    multiply_transposed_strips({a + factors.at(k, k.begin, i), b + factors.at(k, k.begin, j),
                                k.size(), factors.block, scale, earlier(pass), out + place},
                               i == j, ahead);
    if (!last) return;
    if (i == j) mirror_quarter(out + place, side_);
    epilogue({place, side_, side_, side_, i == j});
    if (i != j) transpose(out + place, side_, side_, side_, mirror, side_);
  };
  const Size terms = band(bands.size() - 1).end - band(0).begin;
  count_blocks(terms * n_ * (2 * n_ + 1) / 4.0);
  for_patches({result, side_, terms, bands.size(), true}, needs, multiply);
}

// With X kept tall, this is X · Q.
void PanelProducts::transform(const float* q, const float* x, float scale, float* out,
                              const Epilogue& epilogue) const {
  const Grid tall = grid(m_), square = grid(n_);
  const auto needs = [&](Patch patch, Size pass, Lookahead& ahead) {
    ahead.add(x, tall, {patch.rows, square.band(pass)});
    ahead.add(q, square, {square.band(pass), patch.columns});
  };
  const auto multiply = [&](Size i, Size j, Size pass, Lookahead& ahead) {
    const Range k = square.band(pass), band = tall.band_of(i);
    const Size place = tall.at(band, i, j);
    if (pass == 0) ahead.first(out + place);
    multiply_strips({x + tall.at(band, i, k.begin), q + square.at(k, k.begin, j), k.size(),
                     band.size() * tall.block, scale, earlier(pass), out + place},
                    ahead);
    if (k.end == n_) epilogue({place, side_, side_, side_, false});
  };
  count_blocks(m_ * n_ * n_);
  for_patches({tall, side_, n_, square.bands(), false}, needs, multiply);
}

}  // namespace mso
