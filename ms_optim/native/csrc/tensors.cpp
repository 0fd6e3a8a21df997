#include "tensors.h"

#include <string_view>

#include "isa.h"
#include "numbers.h"

namespace mso {
namespace {

constexpr Size kReadAhead = 4 << 20;  // bytes

Size width_of(Type type) { return type == Type::kFloat32 ? 4 : 2; }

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

void write_halves(const Tensor& tensor, Size offset, Size count, const float* floats) {
  for_halves(tensor, offset, count,
             [=](auto format, auto& half, Size i) { half = format.narrow(floats[i]); });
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

const float* read_floats(const Tensor& tensor, Size offset, Size count, float* buffer) {
  if (tensor.type == Type::kFloat32) return tensor.floats() + offset;
  for_halves(tensor, offset, count,
             [=](auto format, auto half, Size i) { buffer[i] = format.widen(half); });
  return buffer;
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
  if (master) write_halves(values, offset, count, master + offset);
}

float* Moment::open(Size offset, Size count, float* buffer) const {
  if (!in_file()) return const_cast<float*>(read_floats(values, offset, count, buffer));
  const Size width = width_of(values.type), first = start + offset * width;
  // On entering a stretch, ask for the next, which the disk then reads during the arithmetic.
  const Size edge = ceil_div(first, kReadAhead) * kReadAhead;
  if (edge < first + count * width) file.fetch_ahead(edge + kReadAhead, kReadAhead);
  if (values.type == Type::kFloat32) {
    file.read(first, count * width, buffer);
  } else {
    std::uint16_t halves[kChunk];
    file.read(first, count * width, halves);
    read_floats({halves, values.type}, 0, count, buffer);
  }
  return buffer;
}

void Moment::close(Size offset, Size count, const float* floats) const {
  const Size width = width_of(values.type);
  if (values.type == Type::kFloat32) {
    if (in_file()) file.write(start + offset * width, count * width, floats);
  } else if (in_file()) {
    std::uint16_t halves[kChunk];
    write_halves({halves, values.type}, 0, count, floats);
    file.write(start + offset * width, count * width, halves);
  } else {
    write_halves(values, offset, count, floats);
  }
}

}  // namespace mso
