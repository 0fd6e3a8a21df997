#include "tensors.h"

#include <string_view>

#include "isa.h"
#include "numbers.h"

namespace mso {
namespace {

constexpr Size kFloat = sizeof(float);
constexpr Size kReadAhead = 32 * kChunk;

Type type_named(std::string_view name) {
  constexpr std::string_view kNames[] = {"float32", "float16", "bfloat16", "int32", "int64"};
  return static_cast<Type>(std::find(std::begin(kNames), std::end(kNames), name) - kNames);
}

// Calls each(format, half, i) for the chunk's elements, where format is Float16 or Bfloat16.
template <class Each>
void for_halves(const Tensor& tensor, Size offset, Size count, Each each) {
  auto* halves = static_cast<std::uint16_t*>(tensor.data) + offset;
  const auto loop = [=](auto format) {
    vectorized([=] {
#pragma omp simd
      for (Size i = 0; i < count; ++i) each(format, halves[i], i);
    });
  };
  tensor.type == Type::kFloat16 ? loop(Float16{}) : loop(Bfloat16{});
}

}  // namespace

Tensor Arguments::operator[](Size index) const {
  require(index >= 0 && index < count, "there are too few tensors");
  Tensor tensor{data[index], type_named(types[index]), 1, ranks[index], shapes[index]};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    require(tensor.shape[axis] >= 0, "a tensor has an unknown shape");
    tensor.size *= tensor.shape[axis];
  }
  require(tensor.data || tensor.size == 0, "a tensor has no memory");
  return tensor;
}

Tensor Arguments::of_type(Size index, Type type, const char* complaint) const {
  const Tensor tensor = (*this)[index];
  require(tensor.type == type, complaint);
  return tensor;
}

const float* read_floats(const Tensor& tensor, Size offset, Size count, float* room) {
  if (tensor.type == Type::kFloat32) return tensor.floats() + offset;
  for_halves(tensor, offset, count,
             [=](auto format, auto half, Size i) { room[i] = format.widen(half); });
  return room;
}

float* Weight::open(Size offset, Size count) const {
  if (!master) return values.floats() + offset;
  float* exact = master + offset;
  for_halves(values, offset, count, [=](auto format, auto half, Size i) {
    const float seen = format.widen(half);
    exact[i] = format.widen(format.narrow(exact[i])) == seen ? exact[i] : seen;
  });
  return exact;
}

void Weight::close(Size offset, Size count) const {
  if (!master) return;
  const float* exact = master + offset;
  for_halves(values, offset, count,
             [=](auto format, auto& half, Size i) { half = format.narrow(exact[i]); });
}

float* Moment::open(Size offset, Size count, float* room) const {
  if (!in_file()) return memory + offset;
  // On entering a stretch, ask for the next, which the disk then reads during the arithmetic.
  const Size first = start + offset, edge = ceil_div(first, kReadAhead) * kReadAhead;
  if (edge < first + count) file.fetch_ahead((edge + kReadAhead) * kFloat, kReadAhead * kFloat);
  file.read(first * kFloat, count * kFloat, room);
  return room;
}

void Moment::close(Size offset, Size count, const float* values) const {
  if (in_file()) file.write((start + offset) * kFloat, count * kFloat, values);
}

}  // namespace mso
