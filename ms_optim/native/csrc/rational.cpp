#include "rational.h"

#include <cmath>

#include "elementwise.h"

namespace mso {
namespace {

void add_to_diagonal(float* matrix, Part part, float added) {
  if (!part.on_diagonal) return;
  for (Size row = 0; row < part.rows; ++row) matrix[part.offset + row * (part.stride + 1)] += added;
}

// A BLAS does not cut the sums of a thin matrix into blocks, so there even a shorter one is long.
Size segments_for(Shape shape) {
  const bool is_long = shape.longer() > (shape.shorter() < 32 ? 2048 : kLongestSum);
  return is_long ? std::sqrt(shape.longer() / 256) : 1;
}

}  // namespace

void rational_multiplier(const Products& products, const Rational& map, const Gram& gram, float* q,
                         float* spare) {
  const float c = map.c, alpha = map.alpha, beta = map.beta, q1 = map.q1, q2 = map.q2;
  float *r = spare, *minus_h = spare + products.small(), *r1 = q, *z = r;
  gram(r, [&](Part part) {
    change_part(minus_h, part, [=](float, Size i) { return c * r[i]; });
    add_to_diagonal(minus_h, part, 1);
  });
  products.invert(minus_h, q);
  const float cross = 2 * alpha * beta / c, square = beta * beta / c;
  products.symmetric(minus_h, minus_h, r1, [&](Part part) {
    change_part(r1, part, [=](float h2, Size i) {
      return alpha * alpha * r[i] + cross * minus_h[i] - square * (minus_h[i] + h2);
    });
    add_to_diagonal(r1, part, cross);
  });
  products.symmetric(r1, r1, z, [&](Part part) {
    change_part(z, part, [=](float sum, Size i) { return q1 * r1[i] + q2 * sum; });
    add_to_diagonal(z, part, map.q0);
  });
  products.symmetric(minus_h, z, q, [&](Part part) {
    change_part(q, part, [=](float sum, Size i) { return alpha * z[i] - beta * sum; });
  });
}

// X is packed into one end of the workspace, and the result takes the spare matrices' place.
Size rational_workspace(const Products& products) {
  return products.large() + products.small() + std::max(products.large(), 2 * products.small());
}

float* rational_in_float32(const Products& products, float* x, Shape shape, float scale,
                           const Rational& map) {
  const Size large = products.large(), small = products.small();
  float* next = x + rational_workspace(products) - large;
  products.pack(x, next);
  float* q = x < next ? x + large : x - small;
  const Size segments = segments_for(shape);
  const auto gram = [&](float* out, const Epilogue& epilogue) {
    for (Size index = 0; index < segments; ++index) {  // Q's place holds the earlier ones' sum
      products.gram(x, {index, segments}, scale * scale, out, [&](Part part) {
        if (index > 0) change_part(out, part, [=](float sum, Size i) { return sum + q[i]; });
        if (index + 1 == segments) return epilogue(part);
        change_part(q, part, [=](float, Size i) { return out[i]; });
      });
    }
  };
  rational_multiplier(products, map, gram, q, x < next ? q + small : q - 2 * small);
  products.transform(q, x, scale, next, [](Part) {});
  products.unpack(next, x);
  return next;
}

}  // namespace mso
