#include "int16.h"

#include "int16_patch.h"
#include "panels.h"

namespace mso {
namespace {

// The iteration's matrices. A task computes one patch, and quantises it both ways.
template <int kSide>
class Quantized final : public Operands {
 public:
  Quantized(float* matrix, Shape shape, int stretch) : Quantized(matrix, shape) {
    tall_ = factor(m_, n_), wide_ = factor(n_, m_), next_wide_ = factor(n_, m_);
    for (int slot = 0; slot <= stretch; ++slot) small_[slot] = symmetric();
  }

  // For `map_rationally`, whose quantised and float32 matrices take turns in the same memory.
  Quantized(float* matrix, Shape shape, const PanelProducts& panels) : Quantized(matrix, shape) {
    overlap([&] { tall_ = factor(m_, n_); }, [&] { multiplier_ = take(panels.small()); });
    overlap([&] { spare_ = take(2 * panels.small()); },
            [&] { wide_ = factor(n_, m_), small_[0] = symmetric(); });
  }

  Size used() const { return used_; }

  void pack(float scale) { pack(scale, &tall_, &wide_); }

  void map_rationally(float scale, const PanelProducts& panels, const Rational& map) {
    const Grid grid = panels.square();
    pack(scale, &tall_, nullptr);
    const auto products = [&](float* out, const Epilogue& epilogue) { gram(grid, out, epilogue); };
    rational_multiplier(panels, map, products, multiplier_, spare_);
    load(grid, multiplier_);
    pack(scale, nullptr, &wide_);
    transform(true);
  }

  void gram(int out) override {
    const auto prefetch = [&](Size i, Size j, Prefetcher& ahead) {
      prefetch_both(ahead, small_[out].rest, small_[out].rest, i, j);
    };
    for_lower_patches(m_, [&](const Sums& sums) {
      sums.multiply(tall_, tall_, prefetches_, prefetch, [](Size, Size, float*) {});
      sums.store(small_[out], [](Size) { return 0.0f; });
    });
  }

  void combine(int left, int right, Step step, int out) override {
    const Symmetric &u = small_[left], &v = small_[right];
    const auto prefetch = [&](Size i, Size j, Prefetcher& ahead) {
      ahead.add(u.rest.words_at(i, j), kWords);
      if (left != right) ahead.add(v.rest.words_at(i, j), kWords);
      prefetch_both(ahead, small_[out].rest, small_[out].rest, i, j);
    };
    const auto epilogue = [&](Size i, Size j, float* block) { add_terms(u, v, step, i, j, block); };
    for_lower_patches(step.c == 0 ? 1 : n_, [&](const Sums& sums) {
      if (step.c == 0) {
        sums.for_blocks([&](Size i, Size j, float* block) {
          std::fill_n(block, kBlock, 0.0f);
          epilogue(i, j, block);
        });
      } else {
        sums.multiply(u.rest, v.rest, prefetches_, prefetch, epilogue);
      }
      sums.store(small_[out], [&](Size i) {
        return step.a + u.diagonal[i] * (step.b + step.c * v.diagonal[i]);
      });
    });
  }

  void transform(bool last) override {
    const Symmetric& q = small_[0];
    const bool tall = shape_.tall();
    const auto prefetch = [&](Size i, Size j, Prefetcher& ahead) {
      ahead.add_rows(x_at(i, j), kSide, shape_.columns);
      if (!last) prefetch_both(ahead, tall ? tall_ : next_wide_, tall ? next_wide_ : tall_, i, j);
    };
    const auto epilogue = [&](Size i, Size j, float* block) {
      const float scale = scale_, *diagonal = q.diagonal + (tall ? j : i) * kSide;
      if (tall) {
        change_x(i, j, block, [=](Size, Size column, float& x, float& sum) {
          x = sum += scale * diagonal[column] * x;
        });
      } else {
        change_x(i, j, block, [=](Size row, Size, float& x, float& sum) {
          x = sum += scale * diagonal[row] * x;
        });
      }
    };
    for_patches_of_x(n_, [&](const Sums& sums) {
      sums.multiply(tall ? wide_ : q.rest, tall ? q.rest : wide_, prefetches_, prefetch, epilogue);
      if (!last) store_x(sums, &tall_, &next_wide_);
    });
    std::swap(wide_, next_wide_);
    scale_ = 1;
  }

 private:
  using Sums = PatchSums<kSide>;
  static constexpr Size kBlock = Sums::kBlock, kWords = Sums::kWords;
  static constexpr Size kTallestBand = kDeepestPanel / kSide;

  Quantized(float* matrix, Shape shape)
      : matrix_(matrix),
        shape_(shape),
        prefetches_(shape.size() >= kSmallestPrefetched),
        n_(ceil_div(shape.shorter(), kSide)),
        m_(ceil_div(shape.longer(), kSide)),
        used_(ceil_div(shape.size(), 16) * 16) {}

  // Both take their memory from the same place on.
  template <class First, class Second>
  void overlap(const First& first, const Second& second) {
    const Size begin = used_;
    first();
    const Size end = std::exchange(used_, begin);
    second();
    used_ = std::max(used_, end);
  }

  Symmetric symmetric() { return {factor(n_, n_), take(n_ * kSide)}; }

  float* take(Size floats) {
    used_ += floats;
    return matrix_ ? matrix_ + used_ - floats : nullptr;
  }

  Factor factor(Size rows, Size columns) {
    const Grid grid = Grid::in_bands(rows, columns, kTallestBand, kWords);
    Word* words = reinterpret_cast<Word*>(take(grid.size()));
    return {grid, kSide, words, take(grid.bands() * columns * kSide)};
  }

  static void share(Size count, Size blocks, Size depth, const std::function<void(Size)>& task) {
    if (blocks * depth * kBlock * kSide > kSmallestTask) return parallel_for(count, task);
    for (Size index = 0; index < count; ++index) task(index);
  }

  void pack(float scale, const Factor* tall, const Factor* wide) {
    scale_ = scale;
    for_patches_of_x(1, [&](const Sums& sums) {
      for (Size i = sums.rows.begin; i < sums.rows.end; ++i) {
        for (Size j = sums.columns.begin; j < sums.columns.end; ++j) {
          change_x(i, j, sums.at(i, j), [=](Size, Size, float x, float& sum) { sum = scale * x; });
        }
      }
      store_x(sums, tall, wide);
    });
  }

  // The lower half of X·Xᵀ, in float32 blocks.
  void gram(const Grid& grid, float* out, const Epilogue& epilogue) const {
    const auto prefetch = [&](Size i, Size j, Prefetcher& ahead) {
      ahead.add(out + grid.at(i, j), kBlock);
    };
    for_lower_patches(m_, [&](const Sums& sums) {
      sums.multiply(tall_, tall_, prefetches_, prefetch, [&](Size i, Size j, float* block) {
        if (i == j) mirror_quarter(block, kSide);
        std::copy_n(block, kBlock, out + grid.at(i, j));
        epilogue({grid.at(i, j), kSide, kSide, kSide, i == j});
      });
    });
  }

  // Slot 0, from float32 blocks.
  void load(const Grid& grid, const float* q) const {
    for_lower_patches(1, [&](const Sums& sums) {
      sums.for_blocks(
          [&](Size i, Size j, float* block) { std::copy_n(q + grid.at(i, j), kBlock, block); });
      sums.store(small_[0], [](Size) { return 0.0f; });
    });
  }

  // Patches of X as the caller's matrix lies.
  void for_patches_of_x(Size depth, const std::function<void(const Sums&)>& compute) const {
    const Grid &down = (shape_.tall() ? tall_ : wide_).grid,
               &across = (shape_.tall() ? wide_ : tall_).grid;
    const Size count = down.bands() * across.bands();
    const auto patch = [&](Size index) {
      return Patch{down.band(index / across.bands()), across.band(index % across.bands())};
    };
    share(count, m_ * n_, depth,
          [&](Size index) { compute({patch(index), patch((index + 1) % count), false}); });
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
      compute({patches[index], patches[(index + 1) % patches.size()],
               patches[index].rows.begin == patches[index].columns.begin});
    });
  }

  // Where block (i, j) and its transpose will be stored.
  static void prefetch_both(Prefetcher& ahead, const Factor& plain, const Factor& transposed,
                            Size i, Size j) {
    ahead.add(plain.words_at(i, j), kWords);
    ahead.add(transposed.words_at(j, i), kWords);
  }

  // From the product of U and V without their diagonals to b·U + c·U·V, off the diagonal.
  static void add_terms(const Symmetric& u, const Symmetric& v, Step step, Size i, Size j,
                        float* block) {
    vectorized([=, u_words = u.rest.words_at(i, j), u_scales = u.rest.scales_at(i, j),
                v_words = v.rest.words_at(i, j), v_scales = v.rest.scales_at(i, j),
                u_diagonal = u.diagonal + i * kSide, v_diagonal = v.diagonal + j * kSide] {
      float of_u[kSide], of_v[kSide];
      for (Size column = 0; column < kSide; ++column) {
        of_u[column] = (step.b + step.c * v_diagonal[column]) * u_scales[column];
        of_v[column] = step.c * v_scales[column];
      }
      for (Size row = 0; row < kSide; row += 2) {
        float *first = block + row * kSide, *second = first + kSide;
        const float above = u_diagonal[row], below = u_diagonal[row + 1], c = step.c;
#pragma omp simd
        for (Size column = 0; column < kSide; ++column) {
          const Word of = u_words[row / 2 * kSide + column], by = v_words[row / 2 * kSide + column];
          first[column] =
              c * first[column] + of_u[column] * first_of(of) + of_v[column] * above * first_of(by);
          second[column] = c * second[column] + of_u[column] * second_of(of) +
                           of_v[column] * below * second_of(by);
        }
      }
    });
  }

  float* x_at(Size i, Size j) const { return matrix_ + (i * shape_.columns + j) * kSide; }

  // Calls change(row, column, entry of X, its sum) on a block, and clears the sums outside X.
  template <class Change>
  void change_x(Size i, Size j, float* block, Change change) const {
    const Size rows = nth_range(i, kSide, shape_.rows).size();
    const Size columns = nth_range(j, kSide, shape_.columns).size();
    const auto loop = [=, x = x_at(i, j), stride = shape_.columns](Size width) {
      for (Size row = 0; row < rows; ++row) {
#pragma omp simd
        for (Size column = 0; column < width; ++column) {
          change(row, column, x[row * stride + column], block[row * kSide + column]);
        }
        std::fill(block + row * kSide + width, block + (row + 1) * kSide, 0.0f);
      }
    };
    vectorized([=] { columns == kSide ? loop(kSide) : loop(columns); });  // a constant unrolls
    std::fill(block + rows * kSide, block + kBlock, 0.0f);
  }

  // Either form may be left out.
  void store_x(const Sums& sums, const Factor* tall, const Factor* wide) const {
    if (const Factor* plain = shape_.tall() ? tall : wide) sums.store(*plain);
    if (const Factor* transposed = shape_.tall() ? wide : tall) sums.store_transposed(*transposed);
  }

  float* const matrix_;
  const Shape shape_;
  const bool prefetches_;
  const Size n_, m_;  // X's shorter and longer side
  Size used_;
  Factor tall_{}, wide_{}, next_wide_{};  // X, summed along its longer and along its shorter side
  float *multiplier_ = nullptr, *spare_ = nullptr;
  Symmetric small_[kLongestStretch + 1] = {};
  float scale_ = 1;  // what the float32 X has yet to be multiplied by
};

// `room` is what either constructor takes last.
template <class Room, class Use>
auto with_operands(float* x, Shape shape, const Room& room, const Use& use) {
  return current_isa() >= Isa::kAvx512 ? use(Quantized<32>(x, shape, room))
                                       : use(Quantized<16>(x, shape, room));
}

template <class Room>
Size floats_for(Shape shape, const Room& room) {
  return with_operands(nullptr, shape, room, [](auto&& operands) { return operands.used(); });
}

int stretch_for(Shape shape) {
  return choose_stretch(shape, kLongestStretch, [&](int k) { return floats_for(shape, k); });
}

}  // namespace

Size int16_workspace(Shape shape) { return floats_for(shape, stretch_for(shape)); }

float* iterate_in_int16(float* x, Shape shape, float scale, const std::vector<Step>& steps) {
  const int stretch = stretch_for(shape);
  with_operands(x, shape, stretch, [&](auto&& operands) {
    operands.pack(scale);
    take_steps(operands, steps, stretch);
  });
  return x;
}

Size int16_rational_workspace(Shape shape) { return floats_for(shape, PanelProducts(shape)); }

float* rational_in_int16(float* x, Shape shape, float scale, const Rational& map) {
  const PanelProducts panels(shape);
  with_operands(x, shape, panels,
                [&](auto&& operands) { operands.map_rationally(scale, panels, map); });
  return x;
}

}  // namespace mso
