#include "file.h"

#include <fcntl.h>
#include <sys/uio.h>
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
  if (size <= 0) return;
  // This advice fills the page cache with single pages, which for as long as they stay there cost
  // twice as much to read and write as the large ones that a plain read makes. So it is not given
  // for a range that was never written, nor for one that is in the cache already.
  const off_t written = lseek(descriptor, offset, SEEK_DATA);
  if (written >= offset + size || (written < 0 && errno == ENXIO)) return;
#ifdef RWF_NOWAIT  // from glibc 2.27
  char last;
  const iovec one_byte{&last, 1};
  if (preadv2(descriptor, &one_byte, 1, offset + size - 1, RWF_NOWAIT) == 1) return;
#endif
  posix_fadvise(descriptor, offset, size, POSIX_FADV_WILLNEED);
}

void File::check_earlier_writes() const {
  // This waits only for the range, here one byte, but reports any error of the whole file.
  if (sync_file_range(descriptor, 0, 1, SYNC_FILE_RANGE_WAIT_BEFORE) == 0) return;
  if (errno == EIO || errno == ENOSPC || errno == EDQUOT) {
    throw std::system_error(errno, std::generic_category());
  }
}

}  // namespace mso
