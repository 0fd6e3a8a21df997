#include "file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

namespace mso {
namespace {

template <class Transfer>
void transfer_all(Size size, const Transfer& transfer) {
  for (Size done = 0; done < size;) {
    const ssize_t count = transfer(done);
    if (count < 0 && errno == EINTR) continue;
    // No bytes and no error means that the file has been cut short.
    if (count <= 0) throw std::system_error(count < 0 ? errno : EIO, std::generic_category());
    done += count;
  }
}

}  // namespace

void File::read(Size offset, Size size, void* to) const {
  transfer_all(size, [&](Size done) {
    return pread(descriptor, static_cast<char*>(to) + done, size - done, offset + done);
  });
}

void File::write(Size offset, Size size, const void* from) const {
  transfer_all(size, [&](Size done) {
    return pwrite(descriptor, static_cast<const char*>(from) + done, size - done, offset + done);
  });
}

void File::fetch_ahead(Size offset, Size size) const {
  if (size > 0) posix_fadvise(descriptor, offset, size, POSIX_FADV_WILLNEED);
}

void File::check_earlier_writes() const {
  // This waits only for the range, here one byte, but reports any error of the whole file.
  if (sync_file_range(descriptor, 0, 1, SYNC_FILE_RANGE_WAIT_BEFORE) == 0) return;
  if (errno == EIO || errno == ENOSPC || errno == EDQUOT) {
    throw std::system_error(errno, std::generic_category());
  }
}

}  // namespace mso
