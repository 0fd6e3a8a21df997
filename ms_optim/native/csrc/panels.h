// The float32 products of the iteration with AVX2 or AVX-512, on matrices that stay packed.
//
// A BLAS packs both operands anew for each product, computes a triangle only in coarse patches, and
// loses a third of its speed to cache conflicts at widths such as 1024. Here X is packed once, and
// each product writes its result in the order in which the next one reads it.
#pragma once

#include "grid.h"
#include "matrices.h"

namespace mso {

// Whether the current instruction set has the kernels, and they have not been turned off.
bool has_panels();
void use_panels(bool allowed);

// The bits do not depend on the number of threads.
class PanelProducts final : public Products {
 public:
  explicit PanelProducts(Shape shape);

  Size large() const override { return m_ * n_ * side_ * side_; }
  Size small() const override { return n_ * n_ * side_ * side_; }
  void pack(float*& x, float*& spare) const override;
  void unpack(float*& x, float*& spare) const override;
  void for_parts(const Epilogue& visit) const override;
  void gram(const float* x, Segment segment, float scale, float* out,
            const Epilogue& epilogue) const override;
  void symmetric(const float* a, const float* b, float* out,
                 const Epilogue& epilogue) const override;
  void transform(const float* q, const float* x, float scale, float* out,
                 const Epilogue& epilogue) const override;
  void invert(float* a, float* spare) const override;

  // Where the blocks of a small matrix lie.
  Grid square() const { return grid(n_); }

 private:
  Grid grid(Size rows) const;
  void count_blocks(double products) const { count_work(products * 2 * side_ * side_ * side_); }
  void lower_half(const float* a, const float* b, Size depth, Segment segment, float scale,
                  float* out, const Epilogue& epilogue) const;
  void for_blocks(const std::function<void(Size, Size, Shape)>& visit) const;

  Shape shape_;
  Size side_;   // of a block, in floats
  Size m_, n_;  // X's longer and shorter side, in blocks
};

}  // namespace mso
