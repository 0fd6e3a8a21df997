#include "tiles.h"

#include "pool.h"

#ifndef MSO_X86

namespace mso {
Size tile_workspace(Shape) { return INT64_MAX; }
float* iterate_on_tiles(float*, Shape, float, const std::vector<Step>&) { return nullptr; }
}  // namespace mso

#else

#include <optional>
#include <utility>

#include "blocks.h"
#include "transpose.h"

namespace mso {
namespace {

// In blocks. A task's factors, this deep, fit in the level-2 cache.
constexpr Size kDepth = 24, kGroup = 8, kStrip = 4;
// In products of two blocks. Below it, waking another thread costs more than it gives.
constexpr Size kSmallestShared = 2048;
constexpr int kLongestInTiles = 2;  // more steps between restarts would lose too many digits
constexpr Size kBlockFloats = sizeof(Block) / sizeof(float);

// Blocks in rows of `depth`, the summed index running fastest.
struct Panels {
  Block* blocks = nullptr;
  Size depth = 0;
  Block& operator()(Size panel, Size k) const { return blocks[panel * depth + k]; }
};

// A symmetric matrix. Its diagonal is much larger than the rest and would carry most of the
// rounding error, so it is kept apart in float32. `right` may be absent.
struct Symmetric {
  Panels left, right;
  float* diagonal = nullptr;
};

// Calls epilogue(i, j, sums) on the blocks of a patch of left · right, or on those with j <= i.
template <class Epilogue>
MSO_BF16 void multiply_patch(Panels left, Panels right, Patch patch, bool lower,
                             const Epilogue& epilogue) {
  std::optional<Tiles> tiles;
  if (current_isa() == Isa::kAmx) tiles.emplace();
  const auto [rows, columns] = patch;
  // With no depth, one pass clears the sums.
  const Size passes = std::max<Size>(ceil_div(left.depth, kDepth), 1),
             step = ceil_div(left.depth, passes);
  const Size kept = passes > 1 ? rows.size() * columns.size() * kSide * kSide : 0;
  Sums only, *partial = reinterpret_cast<Sums*>(scratch().floats(kept));
  Size products = 0;
  for (Size pass = 0; pass < passes; ++pass) {
    const Range k = nth_range(pass, step, left.depth);
    for (Size i = rows.begin; i < rows.end; ++i) {
      for (Size j = columns.begin; j < columns.end && !(lower && j > i); ++j) {
        Sums& sums = kept ? partial[(i - rows.begin) * columns.size() + j - columns.begin] : only;
        if (tiles) {
          multiply_with_amx(&left(i, k.begin), &right(j, k.begin), k.size(), pass > 0, sums);
        } else {
          multiply_with_avx512(&left(i, k.begin), &right(j, k.begin), k.size(), pass > 0, sums);
        }
        products += k.size();
        if (k.end == left.depth) epilogue(i, j, sums);
      }
    }
  }
  count_work(2 * products * kSide * kSide * kSide);
}

// The iteration's matrices. X is wide here, n × m blocks, whichever way the caller's lies.
class Tiled final : public Operands {
 public:
  Tiled(float* matrix, Shape shape, int stretch)
      : matrix_(matrix),
        shape_(shape),
        n_(ceil_div(shape.shorter(), kSide)),
        m_(ceil_div(shape.longer(), kSide)) {
    // Slot 1 lies where the caller's matrix did: that is read before it and written after it.
    small_[1] = {panels(n_, n_), panels(n_, n_)};
    used_ = std::max(used_, ceil_div(shape.size(), 16) * 16);
    x_ = panels(n_, m_), transposed_ = panels(n_, m_), columns_ = panels(m_, n_);
    small_[0].left = panels(n_, n_);
    if (stretch > 1) small_[0].right = panels(n_, n_), small_[2].left = panels(n_, n_);
    for (Symmetric& each : small_) each.diagonal = take(n_ * kSide);
  }

  Size used() const { return used_; }

  void pack(float scale) {
    scale_ = scale;
    share(ceil_div(shape_.rows, kSide), [&](Size band) { pack_band(band); });
  }

  void gram(int out) override { gram(scale_ * scale_, small_[out]); }

  void combine(int u, int v, Step step, int out) override {
    product(small_[u], small_[v], step, small_[out]);
  }

  void transform(bool last) override {
    share(ceil_div(m_, kStrip),
          [&](Size strip) { transform(small_[0], scale_, nth_range(strip, kStrip, m_), last); });
    scale_ = 1;
  }

 private:
  float* take(Size floats) {
    used_ += floats;
    return matrix_ ? matrix_ + used_ - floats : nullptr;
  }

  Panels panels(Size count, Size depth) {
    return {reinterpret_cast<Block*>(take(count * depth * kBlockFloats)), depth};
  }

  void share(Size count, const std::function<void(Size)>& task) const {
    if (n_ * n_ * m_ >= kSmallestShared) return parallel_for(count, task);
    for (Size index = 0; index < count; ++index) task(index);
  }

  MSO_BF16 void pack_band(Size band) {
    const Range rows = nth_range(band, kSide, shape_.rows);
    for (Size index = 0; index * kSide < shape_.columns; ++index) {
      const Range columns = nth_range(index, kSide, shape_.columns);
      const float* from = matrix_ + rows.begin * shape_.columns + columns.begin;
      Block flipped, &left = shape_.tall() ? flipped : x_(band, index);
      if (rows.size() == kSide && columns.size() == kSide) {
        to_left(from, shape_.columns, left);
      } else {
        Sums padded{};
        for (Size i = 0; i < rows.size(); ++i) {
          std::copy_n(from + i * shape_.columns, columns.size(), padded.at[i]);
        }
        to_left(padded.at[0], kSide, left);
      }
      if (shape_.tall()) {
        flip(left, columns_(band, index));
        left_to_right(left, transposed_(index, band));
        flip(transposed_(index, band), x_(index, band));
      } else {
        flip(left, transposed_(band, index));
        left_to_right(left, columns_(index, band));
      }
    }
  }

  MSO_BF16 void unpack(Size i, Size j, const Sums& sums) const {
    const Range down = nth_range(i, kSide, shape_.shorter()),
                across = nth_range(j, kSide, shape_.longer());
    const Size stride = shape_.columns;
    if (shape_.tall()) {
      return transpose(sums.at[0], kSide, down.size(), across.size(),
                       matrix_ + across.begin * stride + down.begin, stride);
    }
    const std::uint32_t inside = ~0u >> (kSide - across.size());
    for (Size row = 0; row < down.size(); ++row) {
      float* to = matrix_ + (down.begin + row) * stride + across.begin;
      _mm512_mask_storeu_ps(to, inside, _mm512_load_ps(&sums.at[row][0]));
      _mm512_mask_storeu_ps(to + 16, inside >> 16, _mm512_load_ps(&sums.at[row][16]));
    }
  }

  // Stores block (i, j) and its mirror image. The diagonal must have been taken out of it.
  MSO_BF16 static void store(const Symmetric& out, Size i, Size j, const Sums& sums) {
    Block unwanted, &right = out.right.blocks ? out.right(j, i) : unwanted;
    to_left(sums.at[0], kSide, out.left(i, j));
    left_to_right(out.left(i, j), right);
    if (i == j) return;
    flip(right, out.left(j, i));
    if (out.right.blocks) flip(out.left(i, j), out.right(i, j));
  }

  template <class Epilogue>
  void lower_half(Panels left, Panels right, const Epilogue& epilogue) const {
    const Size groups = ceil_div(n_, kGroup);
    share(groups * groups, [&](Size index) {
      const Patch patch{nth_range(groups - 1 - index / groups, kGroup, n_),
                        nth_range(index % groups, kGroup, n_)};
      if (patch.columns.begin <= patch.rows.begin)
        multiply_patch(left, right, patch, true, epilogue);
    });
  }

  // out = scale · X · Xᵀ
  void gram(float scale, const Symmetric& out) const {
    lower_half(x_, transposed_, [&](Size i, Size j, Sums& sums) MSO_BF16 {
      for (auto& row : sums.at) {
        for (float& sum : row) sum *= scale;
      }
      for (int row = 0; i == j && row < kSide; ++row) {
        out.diagonal[i * kSide + row] = std::exchange(sums.at[row][row], 0);
      }
      store(out, i, j, sums);
    });
  }

  // out = a·I + b·U + c·U·V
  void product(const Symmetric& u, const Symmetric& v, Step step, const Symmetric& out) const {
    const Panels left{u.left.blocks, step.c == 0 ? 0 : n_};
    lower_half(left, v.right, [&](Size i, Size j, Sums& sums) MSO_BF16 {
      const float *u_diagonal = u.diagonal + i * kSide, *v_diagonal = v.diagonal + j * kSide;
      const Block &u_block = u.left(i, j), &v_block = v.left(i, j);
      for (int column = 0; column < kSide; column += 16) {
        const __m512 of_u = step.b + step.c * _mm512_load_ps(v_diagonal + column);
        for (int row = 0; row < kSide; ++row) {
          float* sum = &sums.at[row][column];
          const __m512 most = _mm512_fmadd_ps(_mm512_set1_ps(u_diagonal[row]),
                                              widen(v_block, row, column), _mm512_load_ps(sum));
          _mm512_store_ps(sum, _mm512_fmadd_ps(of_u, widen(u_block, row, column), step.c * most));
        }
      }
      for (int row = 0; i == j && row < kSide; ++row) {
        const float diagonals = step.a + u_diagonal[row] * (step.b + step.c * v_diagonal[row]);
        out.diagonal[i * kSide + row] = std::exchange(sums.at[row][row], 0) + diagonals;
      }
      store(out, i, j, sums);
    });
  }

  // X <- scale · Q · X on a strip of columns. The last result is not rounded.
  MSO_BF16 void transform(const Symmetric& q, float scale, Range strip, bool last) const {
    const auto epilogue = [&](Size i, Size j, Sums& sums) MSO_BF16 {
      Block& block = x_(i, j);
      for (int row = 0; row < kSide; ++row) {
        const __m512 diagonal = _mm512_set1_ps(q.diagonal[i * kSide + row]);
        for (int column = 0; column < kSide; column += 16) {
          float* sum = &sums.at[row][column];
          _mm512_store_ps(sum, scale * _mm512_fmadd_ps(diagonal, widen(block, row, column),
                                                       _mm512_load_ps(sum)));
        }
      }
      if (last) return unpack(i, j, sums);
      to_left(sums.at[0], kSide, block);
      flip(block, transposed_(i, j));
    };
    for (Size group = 0; group * kGroup < n_; ++group) {
      multiply_patch(q.left, columns_, {nth_range(group, kGroup, n_), strip}, false, epilogue);
    }
    for (Size j = strip.begin; j < strip.end && !last; ++j) {
      for (Size i = 0; i < n_; ++i) left_to_right(x_(i, j), columns_(j, i));
    }
  }

  float* const matrix_;
  const Shape shape_;
  const Size n_, m_;
  Size used_ = 0;
  Panels x_, transposed_, columns_;  // X as a left factor; Xᵀ and X as right factors
  Symmetric small_[kLongestInTiles + 1];
  float scale_ = 1;  // what X has yet to be multiplied by
};

int stretch_for(Shape shape) {
  return choose_stretch(shape, kLongestInTiles,
                        [&](int k) { return Tiled(nullptr, shape, k).used(); });
}

}  // namespace

Size tile_workspace(Shape shape) { return Tiled(nullptr, shape, stretch_for(shape)).used(); }

float* iterate_on_tiles(float* x, Shape shape, float scale, const std::vector<Step>& steps) {
  const int stretch = stretch_for(shape);
  Tiled operands(x, shape, stretch);
  operands.pack(scale);
  take_steps(operands, steps, stretch);
  return x;
}

}  // namespace mso

#endif
