// Float32 matrix products, by a single-threaded BLAS that Python finds and hands over.
#pragma once

#include "common.h"

namespace mso {

MSO_SHARED_ENUM(Blas, kOneDnn, kOpenBlas);

// `sgemm` is the address of dnnl_sgemm or of cblas_sgemm.
void use_blas(Blas kind, void* sgemm);

// A row-major matrix, or its transpose.
struct Operand {
  const float* data;
  Size stride;
  bool transposed = false;

  Operand t() const { return {data, stride, !transposed}; }
  Operand from_row(Size row) const {
    return {data + row * (transposed ? 1 : stride), stride, transposed};
  }
  Operand from_column(Size column) const { return t().from_row(column).t(); }
};

// out = scale · a · b + kept · out, where a is rows × depth and b is depth × columns.
void gemm(Size rows, Size columns, Size depth, float scale, Operand a, Operand b, float* out,
          Size stride, float kept = 0);

}  // namespace mso
