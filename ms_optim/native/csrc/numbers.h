// Conversions between float32 and the two half precisions, without branches so that loops over
// them vectorise. All round to nearest, ties to even.
#pragma once

#include <cstdint>
#include <cstring>

#include "common.h"

namespace mso {

inline std::uint32_t bits_of(float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float float_of(std::uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline float round_to_bfloat16(float value) {
  const std::uint32_t bits = bits_of(value);
  const std::uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
  return float_of(value != value ? 0x7FC00000 : rounded);
}

struct Bfloat16 {
  static float widen(std::uint16_t half) { return float_of(std::uint32_t{half} << 16); }
  static std::uint16_t narrow(float value) { return bits_of(round_to_bfloat16(value)) >> 16; }
};

struct Float16 {
  static constexpr std::uint32_t kRebias = (127 - 15) << 23, kInfinity = 0x7C00;

  static float widen(std::uint16_t half) {
    const std::uint32_t magnitude = half & 0x7FFF, sign = std::uint32_t{half & 0x8000u} << 16;
    const std::uint32_t normal = (magnitude << 13) + (magnitude >= kInfinity ? 2 : 1) * kRebias;
    const float subnormal = static_cast<int>(magnitude) * 0x1p-24f;
    return float_of(sign | (magnitude < 0x400 ? bits_of(subnormal) : normal));
  }

  static std::uint16_t narrow(float value) {
    const std::uint32_t bits = bits_of(value) & 0x7FFFFFFF, sign = bits_of(value) >> 16 & 0x8000;
    const std::uint32_t normal = (bits - kRebias + 0xFFF + (bits >> 13 & 1)) >> 13;
    // Near 0.5, float32's spacing is that of float16's subnormals, so the addition rounds for us.
    const std::uint32_t subnormal = bits_of(float_of(bits) + 0.5f) - bits_of(0.5f);
    const std::uint32_t finite = normal < kInfinity ? normal : kInfinity;
    return sign | (bits > 0x7F800000 ? 0x7E00 : bits < bits_of(0x1p-14f) ? subnormal : finite);
  }
};

// In double precision, in which no float32's square overflows or underflows.
inline double sum_of_squares(const float* values, Size count) {
  constexpr int kLanes = 32;
  double lanes[kLanes] = {}, sum = 0;
  Size i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int j = 0; j < kLanes; ++j) lanes[j] += double{values[i + j]} * values[i + j];
  }
  for (; i < count; ++i) sum += double{values[i]} * values[i];
  for (int width = kLanes / 2; width > 0; width /= 2) {
    for (int j = 0; j < width; ++j) lanes[j] += lanes[j + width];
  }
  return sum + lanes[0];
}

}  // namespace mso
