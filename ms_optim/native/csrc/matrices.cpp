#include "matrices.h"

#include <atomic>

namespace mso {
namespace {
std::atomic<Size> work{0};
}

void count_work(Size operations) { work.fetch_add(operations, std::memory_order_relaxed); }
Size take_work() { return work.exchange(0); }

}  // namespace mso
