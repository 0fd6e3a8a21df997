// Drives the thread pool as the kernels do, for ThreadSanitizer. It exits with 1 on a wrong result.

#include <numeric>
#include <thread>
#include <vector>

#include "pool.h"

using namespace mso;

namespace {

// Outer tasks of uneven length fill their workspaces through inner tasks, which other threads take.
bool nested_tasks_add_up() {
  const Call call;
  std::vector<double> sums(7);
  parallel_for(sums.size(), [&](Size outer) {
    const Size count = 1 + 40 * outer;
    float* values = workspace().floats(count);
    parallel_for(count, [&](Size inner) {
      float* room = scratch().floats(1 + inner);
      std::this_thread::yield();
      values[inner] = room[inner] = inner;
    });
    sums[outer] = parallel_sum(count, [&](Size inner) { return values[inner]; });
  });
  for (Size outer = 0; outer < Size(sums.size()); ++outer) {
    if (sums[outer] != 20 * outer * (1 + 40 * outer)) return false;
  }
  return true;
}

bool an_inner_failure_reaches_the_caller() {
  const Call call;
  try {
    parallel_for(5, [](Size outer) {
      parallel_for(20, [=](Size inner) { require(outer < 2 || inner < 11, "as planned"); });
    });
  } catch (const std::invalid_argument&) {
    return true;
  }
  return false;
}

void change_threads(int count) {
  const Call call;
  release_workspaces();
  set_thread_count(count);
}

}  // namespace

// MindSpore calls from several threads of its own.
int main() {
  std::vector<int> failures(3);
  std::vector<std::thread> callers;
  for (int& failed : failures) {
    callers.emplace_back([&failed] {
      for (int round = 0; round < 8; ++round) {
        change_threads(2 + round % 4);
        failed += !nested_tasks_add_up() + !an_inner_failure_reaches_the_caller();
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  return std::accumulate(failures.begin(), failures.end(), 0) > 0;
}
