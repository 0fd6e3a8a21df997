// The custom operators. Each throws before it writes anything if its arguments do not fit.
#pragma once

#include "tensors.h"

namespace mso {

// (plan, the tensors that it names...) -> (the directions that it names..., int32 errno or 0)
void step(const Arguments& arguments);

// (iteration, n float32 batches of matrices) -> (n batches, orthogonalised)
void orthogonalize_batches(const Arguments& arguments);

// An iteration and a shape; then whether any of its products would be in int16.
void query_int16(const Arguments& arguments);

// (tensors...) -> (their float32 2-norm, and then each one's own if the result has room)
void global_norm(const Arguments& arguments);

// (header, activation) -> token, and (header, token) -> activation.
void swap_out(const Arguments& arguments);
void swap_in(const Arguments& arguments);

// Frees a file's slots. Writes five numbers about each, for at most `capacity`, and counts those.
Size take_slots(int descriptor, double* records, Size capacity);

}  // namespace mso
