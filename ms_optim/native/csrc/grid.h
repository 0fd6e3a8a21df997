// Where the square blocks of a packed matrix lie: in bands of rows, and within a band column by
// column. Such a column is a panel.
#pragma once

#include "common.h"

namespace mso {

struct Grid {
  Size rows, columns, height;  // in blocks; `height` is a band's
  Size block;                  // in 32-bit words

  // With bands of even height, none above `tallest`.
  static Grid in_bands(Size rows, Size columns, Size tallest, Size block) {
    return {rows, columns, ceil_div(rows, ceil_div(rows, tallest)), block};
  }

  Size size() const { return rows * columns * block; }
  Size bands() const { return ceil_div(rows, height); }
  Range band(Size index) const { return nth_range(index, height, rows); }
  // A 64-bit division takes several times as long on Intel's processors.
  Range band_of(Size row) const { return band(std::uint32_t(row) / std::uint32_t(height)); }
  Size at(Range band, Size row, Size column) const {
    return (band.begin * columns + column * band.size() + row - band.begin) * block;
  }
  Size at(Size row, Size column) const { return at(band_of(row), row, column); }
};

}  // namespace mso
