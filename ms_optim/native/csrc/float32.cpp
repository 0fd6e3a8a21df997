#include "float32.h"

#include "elementwise.h"

namespace mso {
namespace {

// X lies at one end of the workspace and the next X at the other. The small matrices follow X
// towards the other end, so that all but slot 0 may overlap the next X.
Size floats_for(const Products& products, int stretch) {
  const Size large = products.large(), small = products.small();
  return large + small + std::max(large, stretch * small);
}

int stretch_for(const Products& products, Shape shape) {
  return choose_stretch(shape, kLongestStretch, [&](int k) { return floats_for(products, k); });
}

class Floats final : public Operands {
 public:
  Floats(const Products& products, float* x, Size floats, float scale, bool rounds, bool apart)
      : products_(products),
        x_(x),
        next_(x + floats - products.large()),
        scale_(scale),
        rounds_(rounds),
        apart_(apart) {
    products.pack(x_, next_);
  }

  float* result() const { return x_; }

  void gram(int slot) override {
    float* out = small(slot);
    identity_[slot] = 0;
    products_.gram(x_, {}, scale_ * scale_, out, [&](Part part) { round_and_shift(out, part, 0); });
  }

  void combine(int left, int right, Step step, int slot) override {
    const float* u = small(left);
    float* out = small(slot);
    identity_[slot] = step.a + identity_[left] * (step.b + step.c * identity_[right]);
    if (step.c == 0) {
      return products_.for_parts([&](Part part) {
        change_part(out, part, [=](float, Size i) { return step.b * u[i]; });
        round_and_shift(out, part, step.a);
      });
    }
    products_.symmetric(u, small(right), out, [&](Part part) {
      if (step.b != 0 || step.c != 1) {
        change_part(out, part, [=](float sum, Size i) { return step.b * u[i] + step.c * sum; });
      }
      round_and_shift(out, part, step.a);
    });
  }

  void transform(bool last) override {
    if (apart_) {
      products_.for_parts([&](Part part) { round_and_shift(small(0), part, -identity_[0]); });
    }
    products_.transform(small(0), x_, scale_, next_, [&](Part part) {
      if (apart_) {
        const float factor = scale_ * identity_[0], *x = x_;
        change_part(next_, part, [=](float sum, Size i) { return sum + factor * x[i]; });
      }
      if (rounds_ && !last) change_part(next_, part, kRound);
    });
    std::swap(x_, next_);
    scale_ = 1;
    if (last) products_.unpack(x_, next_);
  }

 private:
  float* small(int slot) const {
    const Size size = products_.small();
    return x_ < next_ ? x_ + products_.large() + slot * size : x_ - (slot + 1) * size;
  }

  // Rounds all but the diagonal, if it is to round at all, and adds a number to the diagonal.
  void round_and_shift(float* out, Part part, float added) const {
    if (!part.on_diagonal) return rounds_ ? change_part(out, part, kRound) : void();
    for (Size row = 0; row < part.rows; ++row) {
      const Size begin = part.offset + row * part.stride;
      const float diagonal = out[begin + row] + added;
      if (rounds_) change_part(out, {begin, 1, part.columns, 0, false}, kRound);
      out[begin + row] = diagonal;
    }
  }

  const Products& products_;
  float *x_, *next_;
  float scale_;  // what X has yet to be multiplied by
  const bool rounds_;
  // Whether X's own multiple is added after the product. Within the sum, it comes at another place
  // for each row, so equal rows round differently and the rank of X rises.
  const bool apart_;
  float identity_[kLongestStretch + 1] = {};  // the multiple of I in each slot
};

}  // namespace

Size float32_workspace(const Products& products, Shape shape) {
  return floats_for(products, stretch_for(products, shape));
}

float* iterate_in_float32(const Products& products, float* x, Shape shape, float scale,
                          const std::vector<Step>& steps, bool rounds, double growth) {
  if (rounds) change_all(x, shape.size(), kRound);
  const int stretch = stretch_for(products, shape);
  Floats operands(products, x, floats_for(products, stretch), scale, rounds,
                  !rounds && growth > kLargeGrowth);
  take_steps(operands, steps, stretch);
  return operands.result();
}

}  // namespace mso
