// The threads, and the memory that each reuses from step to step.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "common.h"
#include "isa.h"

namespace mso {

// Memory that only grows. Growing loses what it held.
class Buffer {
 public:
  float* floats(Size count);
  Size bytes() const { return capacity_ * Size{sizeof(float)}; }

 private:
  struct Free {
    void operator()(float* data) const;
  };
  std::unique_ptr<float, Free> data_;
  Size capacity_ = 0;
};

// One call from outside. Calls take turns, and all below may be used only during one.
class Call {
 public:
  Call();

 private:
  std::lock_guard<std::mutex> turn_;
  FloatMode mode_;
};

// Runs task(0) to task(count - 1), and rethrows the first exception. A task may itself call this,
// once deep: threads that find no outer task left help with inner ones. Idle threads sleep.
void parallel_for(Size count, const std::function<void(Size)>& task);

// The sum of the tasks' results, added in order so that it does not depend on timing.
double parallel_sum(Size count, const std::function<double(Size)>& task);

Buffer& workspace();  // this thread's, for the length of an outer task
Buffer& scratch();    // this thread's, for the length of an inner task

int thread_count();
// Those that could help this one now: itself alone, while outer tasks are waiting for a thread.
int available_threads();
void set_thread_count(int count);
Size largest_workspace();  // in bytes, of any one thread, with its scratch
void release_workspaces();

}  // namespace mso
