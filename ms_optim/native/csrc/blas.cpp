#include "blas.h"

namespace mso {
namespace {

using OneDnn = int(char, char, Size, Size, Size, float, const float*, Size, const float*, Size,
                   float, float*, Size);
using Cblas = void(int, int, int, int, int, int, float, const float*, int, const float*, int, float,
                   float*, int);
constexpr int kRowMajor = 101, kPlain = 111, kTransposed = 112;

Blas library;
void* function = nullptr;

}  // namespace

void use_blas(Blas kind, void* sgemm) { library = kind, function = sgemm; }

void gemm(Size rows, Size columns, Size depth, float scale, Operand a, Operand b, float* out,
          Size stride, float kept) {
  require(function, "no BLAS has been loaded");
  if (library == Blas::kOpenBlas) {
    reinterpret_cast<Cblas*>(function)(
        kRowMajor, a.transposed ? kTransposed : kPlain, b.transposed ? kTransposed : kPlain, rows,
        columns, depth, scale, a.data, a.stride, b.data, b.stride, kept, out, stride);
  } else if (reinterpret_cast<OneDnn*>(function)(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N',
                                                 rows, columns, depth, scale, a.data, a.stride,
                                                 b.data, b.stride, kept, out, stride)) {
    throw std::runtime_error("dnnl_sgemm failed");
  }
}

}  // namespace mso
