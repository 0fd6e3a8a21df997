// Moving activations to a file and back. Each write takes the next slot, and its token is the
// slot's number, so a block may be called any number of times.

#include <chrono>
#include <map>
#include <utility>

#include "operators.h"
#include "pool.h"

namespace mso {
namespace {

constexpr Size kPart = 1 << 21;  // bytes that one thread moves at a time
constexpr Size kPage = 4096;

struct Slot {
  Size block, offset, size;
  double arrived, resumed = 0, moving = 0;  // in seconds
};

std::map<int, std::vector<Slot>> slots;  // by descriptor

double now() {
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double>(time).count();
}

// The header holds the file's descriptor and the block's number.
const Size* header_of(const Arguments& arguments) {
  const Tensor header = arguments.of_type(0, Type::kInt64, "the header is not int64");
  require(header.size == 2, "the header is not two numbers");
  return static_cast<const Size*>(header.data);
}

Size bytes_of(const Tensor& tensor) {
  require(tensor.is_float(), "an activation is not a float");
  return tensor.size * (tensor.type == Type::kFloat32 ? 4 : 2);
}

template <class Move>
void move_all(File file, Slot& slot, const Tensor& tensor, const Move& move) {
  const double start = now();
  parallel_for(ceil_div(slot.size, kPart), [&](Size index) {
    const Range part = nth_range(index, kPart, slot.size);
    move(file, slot.offset + part.begin, part.size(), static_cast<char*>(tensor.data) + part.begin);
  });
  file.check_earlier_writes();
  slot.moving += now() - start;
}

}  // namespace

void swap_out(const Arguments& arguments) {
  const Size* header = header_of(arguments);
  const Tensor tensor = arguments[1];
  const Tensor token = arguments.of_type(2, Type::kFloat32, "the token is not float32");
  require(token.size == 1, "the token is not one number");
  auto& used = slots[header[0]];
  const Size offset =
      used.empty() ? 0 : ceil_div(used.back().offset + used.back().size, kPage) * kPage;
  used.push_back({header[1], offset, bytes_of(tensor), now()});
  move_all({static_cast<int>(header[0])}, used.back(), tensor, std::mem_fn(&File::write));
  *token.floats() = used.size() - 1;
}

void swap_in(const Arguments& arguments) {
  const File file{static_cast<int>(header_of(arguments)[0])};
  const Tensor token = arguments.of_type(1, Type::kFloat32, "the token is not float32");
  auto& used = slots[file.descriptor];
  require(token.size == 1 && *token.floats() >= 0 && *token.floats() < used.size(), "no such slot");
  const Size index = *token.floats();
  Slot& slot = used[index];
  // Where shapes vary, a tensor of the output's shape comes before it.
  const Tensor output = arguments[arguments.count - 1];
  require(bytes_of(output) == slot.size, "an activation does not fit its slot");
  move_all(file, slot, output, std::mem_fn(&File::read));
  if (slot.resumed == 0) {
    slot.resumed = now();
  } else if (index > 0) {  // this is the backward pass, which wants the slot before it next
    file.fetch_ahead(used[index - 1].offset, used[index - 1].size);
  }
}

Size take_slots(int descriptor, double* records, Size capacity) {
  const auto used = std::exchange(slots[descriptor], {});
  const Size count = std::min<Size>(capacity, used.size());
  for (Size index = 0; index < count; ++index) {
    const Slot& slot = used[index];
    const double record[] = {double(slot.block), double(slot.size), slot.arrived, slot.resumed,
                             slot.moving};
    records = std::copy(std::begin(record), std::end(record), records);
  }
  return count;
}

}  // namespace mso
