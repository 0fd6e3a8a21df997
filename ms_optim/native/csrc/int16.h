// Orthogonalising on 16-bit integer products, which x86 processors do at up to twice float32's
// rate.
//
// The summed index is cut into bands, and each band of a factor's row or column has a scale of its
// own. X itself stays in float32, and so do the small matrices' diagonals: rounding then cannot
// raise the rank of X, which the later steps would amplify several hundred times.
#pragma once

#include "gram_form.h"
#include "rational.h"

namespace mso {

// In floats, with the matrix itself, which comes first.
Size int16_workspace(Shape shape);

// Orthogonalises scale · x in place. The bits do not depend on the number of threads.
float* iterate_in_int16(float* x, Shape shape, float scale, const std::vector<Step>& steps);

// The same for the rational method's first and last product. With the three between them in int16
// too, the error would be three to five times as large.
Size int16_rational_workspace(Shape shape);
float* rational_in_int16(float* x, Shape shape, float scale, const Rational& map);

}  // namespace mso
