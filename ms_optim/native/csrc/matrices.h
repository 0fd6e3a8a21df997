// What the iteration asks of its matrices, however they lie in memory.
#pragma once

#include <functional>

#include "common.h"

namespace mso {

struct Shape {
  Size rows, columns;

  Size size() const { return rows * columns; }
  Size shorter() const { return std::min(rows, columns); }
  Size longer() const { return std::max(rows, columns); }
  bool tall() const { return rows > columns; }
};

// A rectangle of a matrix, by its rows and columns.
struct Patch {
  Range rows, columns;
};

// A rectangle of a matrix, by its place in memory.
struct Part {
  Size offset, rows, columns, stride;
  bool on_diagonal;  // of a small matrix; it is then a square
};

// One of `count` nearly equal segments of a range.
struct Segment {
  Size index = 0, count = 1;

  Range of(Size total) const { return {total * index / count, total * (index + 1) / count}; }
};

// Called on each part of a result while it is still in the cache.
using Epilogue = std::function<void(Part)>;

// Float32 products for one shape. X is the large matrix, seen as wide. The small ones are square
// and symmetric: half of such a result is computed, put through the epilogue and mirrored.
class Products {
 public:
  virtual ~Products() = default;

  // In floats.
  virtual Size large() const = 0;
  virtual Size small() const = 0;

  // From row-major to the products' own order, and back. `x` may change places with `spare`.
  virtual void pack(float*& x, float*& spare) const = 0;
  virtual void unpack(float*& x, float*& spare) const = 0;

  // Calls `visit` on parts that cover a small matrix.
  virtual void for_parts(const Epilogue& visit) const = 0;

  // out = scale · X · Xᵀ, summed over one segment of X's longer side
  virtual void gram(const float* x, Segment segment, float scale, float* out,
                    const Epilogue& epilogue) const = 0;
  // out = A · B, for two that commute
  virtual void symmetric(const float* a, const float* b, float* out,
                         const Epilogue& epilogue) const = 0;
  // out = scale · Q · X
  virtual void transform(const float* q, const float* x, float scale, float* out,
                         const Epilogue& epilogue) const = 0;
  // A <- -A⁻¹, where no eigenvalue of A is below 1. It reads only what an epilogue gets to see.
  // `spare` is a small matrix too.
  virtual void invert(float* a, float* spare) const = 0;
};

// In multiplications. Below it, waking another thread costs more than it gives.
constexpr Size kSmallestTask = 1 << 24;

// The floating-point operations of all products since the last `take_work`.
void count_work(Size operations);
Size take_work();

}  // namespace mso
