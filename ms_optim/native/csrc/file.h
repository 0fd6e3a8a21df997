// Reading and writing a scratch file that Python has opened.
#pragma once

#include <system_error>

#include "common.h"

namespace mso {

// Failures throw std::system_error. Offsets and sizes are in bytes.
struct File {
  int descriptor = -1;

  void read(Size offset, Size size, void* to) const;
  void write(Size offset, Size size, const void* from) const;
  // Asks the kernel to start reading, and returns at once.
  void fetch_ahead(Size offset, Size size) const;
  // Writes reach the disk later. If one failed there, what was read since may be stale.
  void check_earlier_writes() const;
};

}  // namespace mso
