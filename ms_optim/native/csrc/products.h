// The float32 products of the iteration, by the BLAS, on matrices that stay row-major.
#pragma once

#include "blas.h"
#include "matrices.h"

namespace mso {

// Products are cut into patches for the threads. The cut depends on the shape and the number of
// threads alone, so the bits do not depend on who takes which patch.
class BlasProducts final : public Products {
 public:
  explicit BlasProducts(Shape shape) : shape_(shape), n_(shape.shorter()) {}

  Size large() const override { return shape_.size(); }
  Size small() const override { return n_ * n_; }
  void pack(float*&, float*&) const override {}
  void unpack(float*&, float*&) const override {}
  void for_parts(const Epilogue& visit) const override { visit({0, n_, n_, n_, true}); }
  void gram(const float* x, Segment segment, float scale, float* out,
            const Epilogue& epilogue) const override;
  void symmetric(const float* a, const float* b, float* out,
                 const Epilogue& epilogue) const override;
  void transform(const float* q, const float* x, float scale, float* out,
                 const Epilogue& epilogue) const override;
  void invert(float* a, float* spare) const override;

  // As `symmetric` and `transform`, where rounding has made a small matrix unsymmetric.
  void general(const float* a, const float* b, float* out, const Epilogue& epilogue) const;
  void transform(Operand q, const float* x, float scale, float* out,
                 const Epilogue& epilogue) const;

 private:
  Shape shape_;
  Size n_;
};

}  // namespace mso
