#include "int16.h"

#include <utility>

#include "grid.h"
#include "int16_kernels.h"
#include "pool.h"
#include "transpose.h"

namespace mso {
namespace {

// A quantised matrix, whose summed index runs down its rows.
struct Factor {
  Grid grid;
  Size side;
  Word* words;
  float* scales;

  Word* words_at(Size row, Size column) const { return words + grid.at(row, column); }
  float* scales_at(Size row, Size column) const {
    return scales + (row / grid.height * grid.columns + column) * side;
  }
};

struct Symmetric {
  Factor rest;  // with zeros on its diagonal
  float* diagonal;
};

// The iteration's matrices. A task computes one band of rows by one band of columns, a patch, and
// quantises it both ways while it is in the cache. Places and sizes are in blocks of kSide × kSide.
template <int kSide>
class Quantized final : public Operands {
 public:
  Quantized(float* matrix, Shape shape, int stretch)
      : matrix_(matrix),
        shape_(shape),
        n_(ceil_div(shape.shorter(), kSide)),
        m_(ceil_div(shape.longer(), kSide)),
        used_(ceil_div(shape.size(), 16) * 16),
        tall_(factor(m_, n_)),
        wide_(factor(n_, m_)),
        next_wide_(factor(n_, m_)) {
    for (int slot = 0; slot <= stretch; ++slot) small_[slot] = {factor(n_, n_), take(n_ * kSide)};
  }

  Size used() const { return used_; }

  void pack(float scale) {
    scale_ = scale;
    for_patches_of_x(1, [&](const Sums& sums) {
      for_rows_of_x(sums, [=](Size, Size, const float* x, float* to, Size count) {
#pragma omp simd
        for (Size j = 0; j < count; ++j) to[j] = scale * x[j];
      });
      store_x(sums, wide_);
    });
  }

  void gram(int out) override {
    for_lower_patches(m_, [&](const Sums& sums) {
      multiply(tall_, tall_, sums, [](Size, Size, float*) {});
      store(sums, small_[out], [](Size) { return 0.0f; });
    });
  }

  void combine(int left, int right, Step step, int out) override {
    const Symmetric &u = small_[left], &v = small_[right];
    for_lower_patches(step.c == 0 ? 1 : n_, [&](const Sums& sums) {
      const auto finish = [&](Size i, Size j, float* block) { add_terms(u, v, step, i, j, block); };
      if (step.c == 0) {
        sums.for_blocks([&](Size i, Size j, float* block) {
          std::fill_n(block, kBlock, 0.0f);
          finish(i, j, block);
        });
      } else {
        multiply(u.rest, v.rest, sums, finish);
      }
      store(sums, small_[out],
            [&](Size i) { return step.a + u.diagonal[i] * (step.b + step.c * v.diagonal[i]); });
    });
  }

  void transform(bool last) override {
    const Symmetric& q = small_[0];
    const bool tall = shape_.tall();
    for_patches_of_x(n_, [&](const Sums& sums) {
      multiply(tall ? wide_ : q.rest, tall ? q.rest : wide_, sums, [](Size, Size, float*) {});
      for_rows_of_x(sums, [tall, scale = scale_, diagonal = q.diagonal](
                              Size row, Size column, float* x, float* sum, Size count) {
        if (tall) {
#pragma omp simd
          for (Size j = 0; j < count; ++j) x[j] = sum[j] += scale * diagonal[column + j] * x[j];
        } else {
          const float factor = scale * diagonal[row];
#pragma omp simd
          for (Size j = 0; j < count; ++j) x[j] = sum[j] += factor * x[j];
        }
      });
      if (!last) store_x(sums, next_wide_);
    });
    std::swap(wide_, next_wide_);
    scale_ = 1;
  }

 private:
  static constexpr Size kBlock = kSide * kSide, kTallestBand = kDeepestPanel / kSide;

  // A patch of a result, in this thread's scratch, panel after panel.
  struct Sums {
    Sums(Patch patch, bool lower)
        : rows(patch.rows),
          columns(patch.columns),
          lower(lower),
          data(scratch().floats((rows.size() + 1) * columns.size() * kBlock)) {}

    float* at(Size i, Size j) const {
      return data + ((j - columns.begin) * rows.size() + i - rows.begin) * kBlock;
    }
    float* spare_panel() const { return at(rows.begin, columns.end); }

    template <class Visit>
    void for_blocks(const Visit& visit) const {
      for (Size j = columns.begin; j < columns.end; ++j) {
        for (Size i = lower ? j : rows.begin; i < rows.end; ++i) visit(i, j, at(i, j));
      }
    }

    Range rows, columns;
    bool lower;  // whether it lies on a symmetric matrix's diagonal, so that half is computed
    float* data;
  };

  float* take(Size floats) {
    used_ += floats;
    return matrix_ ? matrix_ + used_ - floats : nullptr;
  }

  Factor factor(Size rows, Size columns) {
    const Grid grid = Grid::in_bands(rows, columns, kTallestBand, kBlock / 2);
    Word* words = reinterpret_cast<Word*>(take(grid.size()));
    return {grid, kSide, words, take(grid.bands() * columns * kSide)};
  }

  static void share(Size count, Size blocks, Size depth, const std::function<void(Size)>& task) {
    if (blocks * depth * kBlock * kSide > kSmallestTask) return parallel_for(count, task);
    for (Size index = 0; index < count; ++index) task(index);
  }

  // Patches of X as the caller's matrix lies.
  void for_patches_of_x(Size depth, const std::function<void(const Sums&)>& compute) const {
    const Grid &down = (shape_.tall() ? tall_ : wide_).grid,
               &across = (shape_.tall() ? wide_ : tall_).grid;
    share(down.bands() * across.bands(), m_ * n_, depth, [&](Size index) {
      compute({{down.band(index / across.bands()), across.band(index % across.bands())}, false});
    });
  }

  // Those on the diagonal are half the work, and come last so that the threads end together.
  void for_lower_patches(Size depth, const std::function<void(const Sums&)>& compute) const {
    const Grid& grid = wide_.grid;
    std::vector<Patch> patches;
    for (Size i = 0; i < grid.bands(); ++i) {
      for (Size j = 0; j < i; ++j) patches.push_back({grid.band(i), grid.band(j)});
    }
    for (Size i = 0; i < grid.bands(); ++i) patches.push_back({grid.band(i), grid.band(i)});
    share(patches.size(), n_ * n_ / 2, depth, [&](Size index) {
      compute({patches[index], patches[index].rows.begin == patches[index].columns.begin});
    });
  }

  // sums = leftᵀ · right, with finish(i, j, block) on each block as it is complete.
  template <class Finish>
  static void multiply(const Factor& left, const Factor& right, const Sums& sums,
                       const Finish& finish) {
    Size products = 0;
    for (Size pass = 0; pass < left.grid.bands(); ++pass) {
      const Range k = left.grid.band(pass);
      sums.for_blocks([&](Size i, Size j, float* block) {
        multiply_panels({{left.words_at(k.begin, i), left.scales_at(k.begin, i)},
                         {right.words_at(k.begin, j), right.scales_at(k.begin, j)},
                         k.size() * kSide / 2,
                         pass > 0,
                         block});
        products += k.size();
        if (k.end == left.grid.rows) finish(i, j, block);
      });
    }
    count_work(2 * products * kBlock * kSide);
  }

  // From the product of U and V without their diagonals to b·U + c·U·V, off the diagonal.
  static void add_terms(const Symmetric& u, const Symmetric& v, Step step, Size i, Size j,
                        float* block) {
    vectorized([=, u_words = u.rest.words_at(i, j), u_scales = u.rest.scales_at(i, j),
                v_words = v.rest.words_at(i, j), v_scales = v.rest.scales_at(i, j),
                u_diagonal = u.diagonal + i * kSide, v_diagonal = v.diagonal + j * kSide] {
      float of_u[kSide], of_v[kSide];
      for (int column = 0; column < kSide; ++column) {
        of_u[column] = (step.b + step.c * v_diagonal[column]) * u_scales[column];
        of_v[column] = step.c * v_scales[column];
      }
      for (int row = 0; row < kSide; row += 2) {
        float *first = block + row * kSide, *second = first + kSide;
        const float above = u_diagonal[row], below = u_diagonal[row + 1], c = step.c;
#pragma omp simd
        for (int column = 0; column < kSide; ++column) {
          const Word of = u_words[row / 2 * kSide + column], by = v_words[row / 2 * kSide + column];
          first[column] =
              c * first[column] + of_u[column] * first_of(of) + of_v[column] * above * first_of(by);
          second[column] = c * second[column] + of_u[column] * second_of(of) +
                           of_v[column] * below * second_of(by);
        }
      }
    });
  }

  // Calls visit(row, column, entries of X, their sums, count) on each row of each block, and clears
  // the sums that lie outside X.
  template <class Visit>
  void for_rows_of_x(const Sums& sums, Visit visit) const {
    vectorized([=, matrix = matrix_, shape = shape_] {
      for (Size row = sums.rows.begin * kSide; row < sums.rows.end * kSide; ++row) {
        for (Size j = sums.columns.begin; j < sums.columns.end; ++j) {
          float* sum = sums.at(row / kSide, j) + row % kSide * kSide;
          const Size column = j * kSide;
          const Size count = row < shape.rows ? std::min<Size>(kSide, shape.columns - column) : 0;
          if (count == kSide) {  // a constant count unrolls
            visit(row, column, matrix + row * shape.columns + column, sum, kSide);
            continue;
          }
          if (count) visit(row, column, matrix + row * shape.columns + column, sum, count);
          std::fill(sum + count, sum + kSide, 0.0f);
        }
      }
    });
  }

  static void store_panel(const float* panel, Range rows, Size column, const Factor& to) {
    vectorized(
        [=, words = to.words_at(rows.begin, column), scales = to.scales_at(rows.begin, column)] {
          quantize<kSide>(panel, rows.size() * kSide, words, scales);
        });
  }

  static void store(const Sums& sums, const Factor& to) {
    for (Size j = sums.columns.begin; j < sums.columns.end; ++j) {
      store_panel(sums.at(sums.rows.begin, j), sums.rows, j, to);
    }
  }

  static void store_transposed(const Sums& sums, const Factor& to) {
    float* panel = sums.spare_panel();
    for (Size i = sums.rows.begin; i < sums.rows.end; ++i) {
      for (Size j = sums.columns.begin; j < sums.columns.end; ++j) {
        transpose_block(sums.at(i, j), panel + (j - sums.columns.begin) * kBlock);
      }
      store_panel(panel, sums.columns, i, to);
    }
  }

  static void transpose_block(const float* from, float* to) {
    transpose(from, kSide, kSide, kSide, to, kSide);
  }

  void store_x(const Sums& sums, const Factor& wide) const {
    store(sums, shape_.tall() ? tall_ : wide);
    store_transposed(sums, shape_.tall() ? wide : tall_);
  }

  // Stores a patch and its mirror image. Entry i of the diagonal is its sum plus added(i).
  template <class Added>
  static void store(const Sums& sums, const Symmetric& to, const Added& added) {
    if (sums.lower) {
      sums.for_blocks([&](Size i, Size j, float* block) {
        if (i != j) return transpose_block(block, sums.at(j, i));
        for (int row = 0; row < kSide; ++row) {
          const Size place = i * kSide + row;
          to.diagonal[place] = std::exchange(block[row * (kSide + 1)], 0) + added(place);
        }
      });
    } else {
      store_transposed(sums, to.rest);
    }
    store(sums, to.rest);
  }

  float* const matrix_;
  const Shape shape_;
  const Size n_, m_;  // X's shorter and longer side
  Size used_;
  Factor tall_, wide_, next_wide_;  // X, summed along its longer and along its shorter side
  Symmetric small_[kLongestStretch + 1] = {};
  float scale_ = 1;  // what the float32 X has yet to be multiplied by
};

// Calls use(operands, their longest stretch).
template <int kSide, class Use>
void with_operands(float* x, Shape shape, const Use& use) {
  const int stretch = choose_stretch(
      shape, kLongestStretch, [&](int k) { return Quantized<kSide>(nullptr, shape, k).used(); });
  Quantized<kSide> operands(x, shape, stretch);
  use(operands, stretch);
}

template <class Use>
void with_operands(float* x, Shape shape, const Use& use) {
  current_isa() >= Isa::kAvx512 ? with_operands<32>(x, shape, use)
                                : with_operands<16>(x, shape, use);
}

}  // namespace

Size int16_workspace(Shape shape) {
  Size floats = 0;
  with_operands(nullptr, shape, [&](auto& operands, int) { floats = operands.used(); });
  return floats;
}

float* iterate_in_int16(float* x, Shape shape, float scale, const std::vector<Step>& steps) {
  with_operands(x, shape, [&](auto& operands, int stretch) {
    operands.pack(scale);
    take_steps(operands, steps, stretch);
  });
  return x;
}

}  // namespace mso
