// Moving one activation to its slot of a file, and back.

#include "operators.h"
#include "pool.h"

namespace mso {
namespace {

constexpr Size kPart = 1 << 21;  // bytes that one thread moves at a time

// The words of swap/transfer.py.
struct Slot {
  Size descriptor, offset, size, next_offset, next_size;
};

template <class Move>
void move_parts(const Arguments& arguments, const Tensor& tensor, const Move& move) {
  const Tensor words = arguments.of_type(0, Type::kInt64, "the slot is not int64");
  require(words.size * sizeof(Size) == sizeof(Slot), "the slot has the wrong length");
  const Slot slot = *static_cast<const Slot*>(words.data);
  require(tensor.is_float(), "an activation is not a float");
  require(tensor.size * (tensor.type == Type::kFloat32 ? 4 : 2) == slot.size,
          "an activation does not fit its slot");
  const File file{static_cast<int>(slot.descriptor)};
  parallel_for(ceil_div(slot.size, kPart), [&](Size index) {
    const Range part = nth_range(index, kPart, slot.size);
    move(file, slot.offset + part.begin, part.size(), static_cast<char*>(tensor.data) + part.begin);
  });
  file.check_earlier_writes();
  file.fetch_ahead(slot.next_offset, slot.next_size);
}

}  // namespace

void swap_out(const Arguments& arguments) {
  const Tensor token = arguments.of_type(2, Type::kFloat32, "the token is not float32");
  move_parts(arguments, arguments[1], std::mem_fn(&File::write));
  std::fill_n(token.floats(), token.size, 0.0f);
}

void swap_in(const Arguments& arguments) {
  move_parts(arguments, arguments[2], std::mem_fn(&File::read));
}

}  // namespace mso
