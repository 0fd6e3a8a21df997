// How a kernel cuts a block of sums, two vectors wide and as high, into what the registers hold.
#pragma once

#include <type_traits>

#include "transpose.h"

namespace mso {

template <int kValue>
constexpr std::integral_constant<int, kValue> kConstant{};

// Calls compute(top, rows, vectors) on parts that cover the block, with all three as constants. Of
// a block `on_diagonal` it leaves out the upper right quarter, for `mirror_quarter` to fill.
template <int kLanes, class Compute>
void for_register_tiles(bool on_diagonal, const Compute& compute) {
  constexpr int kSide = 2 * kLanes, kFirst = (kSide + 2) / 3, kSecond = (kSide + 1) / 3;
  if (on_diagonal) {
    compute(kConstant<0>, kConstant<kLanes>, kConstant<1>);
    compute(kConstant<kLanes>, kConstant<kLanes / 2>, kConstant<2>);
    compute(kConstant<kLanes * 3 / 2>, kConstant<kLanes / 2>, kConstant<2>);
  } else {
    compute(kConstant<0>, kConstant<kFirst>, kConstant<2>);
    compute(kConstant<kFirst>, kConstant<kSecond>, kConstant<2>);
    compute(kConstant<kFirst + kSecond>, kConstant<kSide / 3>, kConstant<2>);
  }
}

inline void mirror_quarter(float* block, Size side) {
  const Size half = side / 2;
  transpose(block + half * side, side, half, half, block + half, side);
}

}  // namespace mso
