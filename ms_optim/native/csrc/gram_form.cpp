#include "gram_form.h"

#include <utility>

namespace mso {
namespace {

// Leaves Q in slot 0.
void take_stretch(Operands& operands, const Step* steps, int count) {
  if (count == 1) {
    operands.gram(1);
    operands.combine(1, 1, steps[0], 0);
    return;
  }
  int r = 0, q = 1, z = 2, spare = 3;
  operands.gram(r);
  operands.combine(r, r, steps[0], q);  // the first Z is Q
  operands.combine(q, r, kPlainProduct, z);
  operands.combine(z, q, kPlainProduct, r);
  for (int index = 1; index < count - 1; ++index) {
    operands.combine(r, r, steps[index], z);
    operands.combine(z, q, kPlainProduct, spare);
    std::swap(q, spare);
    operands.combine(z, r, kPlainProduct, spare);
    operands.combine(spare, z, kPlainProduct, r);
  }
  operands.combine(r, r, steps[count - 1], z);
  operands.combine(z, q, kPlainProduct, r);
}

}  // namespace

void take_steps(Operands& operands, const std::vector<Step>& steps, int longest) {
  for (std::size_t first = 0; first < steps.size();) {
    int count = 1;
    while (count < longest && !steps[first + count - 1].restart) ++count;
    take_stretch(operands, &steps[first], count);
    first += count;
    operands.transform(first == steps.size());
  }
}

}  // namespace mso
