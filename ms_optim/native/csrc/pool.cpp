#include "pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <numeric>
#include <thread>
#include <vector>

namespace mso {
namespace {

struct Job {
  const std::function<void(Size)>& task;
  const Size count;
  std::atomic<Size> next{0};
  int helpers = 0;
  std::exception_ptr error = nullptr;
};

struct ThreadMemory {
  Buffer workspace, scratch;
};

thread_local ThreadMemory* own_memory = nullptr;
thread_local int depth = 0;
thread_local const Job* outer = nullptr;

class Pool {
 public:
  explicit Pool(int threads) : memories(threads) {
    try {
      for (int index = 1; index < threads; ++index) {
        workers_.emplace_back([this, index] { serve(memories[index]); });
      }
    } catch (const std::system_error&) {
      // At the limit of threads, those that did start do all the tasks.
    }
  }

  ~Pool() {
    {
      std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_all();
    for (auto& worker : workers_) worker.join();
  }

  void run(Job& job) {
    std::unique_lock lock(mutex_);
    jobs_.push_back(&job);
    lock.unlock();
    changed_.notify_all();
    drain(job);
    lock.lock();
    jobs_.erase(std::find(jobs_.begin(), jobs_.end(), &job));
    // Inside a task, this thread's workspace is in use, so it cannot take another outer task.
    while (job.helpers > 0) {
      if (depth > 0 || !help(lock)) changed_.wait(lock);
    }
  }

  std::vector<ThreadMemory> memories;

 private:
  void serve(ThreadMemory& memory) {
    pthread_setname_np(pthread_self(), "ms_optim");
    const FloatMode mode;
    own_memory = &memory;
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      if (!help(lock)) changed_.wait(lock);
    }
  }

  // Works on the oldest job that has tasks left, if there is one.
  bool help(std::unique_lock<std::mutex>& lock) {
    for (Job* job : jobs_) {
      if (job->next >= job->count) continue;
      ++job->helpers;
      lock.unlock();
      drain(*job);
      lock.lock();
      if (--job->helpers == 0) changed_.notify_all();
      return true;
    }
    return false;
  }

  void drain(Job& job) {
    if (++depth == 1) outer = &job;
    try {
      for (Size index; (index = job.next++) < job.count;) job.task(index);
    } catch (...) {
      job.next = job.count;
      std::lock_guard lock(mutex_);
      if (!job.error) job.error = std::current_exception();
    }
    --depth;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Job*> jobs_;
  std::vector<std::thread> workers_;
  bool stopping_ = false;
};

struct Process {
  std::mutex turn;
  std::unique_ptr<Pool> pool;
};

int threads = 1;

// Never destroyed: at exit another thread may be in a call, and a forked child has no workers to
// join. The child starts over.
Process& process() {
  static Process* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Process; });
    return new Process;
  }();
  return *current;
}

}  // namespace

void Buffer::Free::operator()(float* data) const { std::free(data); }

float* Buffer::floats(Size count) {
  if (count > capacity_) {
    constexpr std::size_t kHugePage = 2 << 20;
    const std::size_t size = count * sizeof(float);
    data_.reset();
    capacity_ = 0;
    void* memory = nullptr;
    if (posix_memalign(&memory, size >= kHugePage ? kHugePage : 64, size)) throw std::bad_alloc();
    if (size >= kHugePage) madvise(memory, size, MADV_HUGEPAGE);
    data_.reset(static_cast<float*>(memory));
    capacity_ = count;
  }
  return data_.get();
}

Call::Call() : turn_(process().turn) {
  auto& pool = process().pool;
  if (!pool) pool = std::make_unique<Pool>(threads);
  own_memory = &pool->memories[0];
}

void parallel_for(Size count, const std::function<void(Size)>& task) {
  if (count <= 1 || threads == 1) {
    for (Size index = 0; index < count; ++index) task(index);
    return;
  }
  Job job{task, count};
  process().pool->run(job);
  if (job.error) std::rethrow_exception(job.error);
}

double parallel_sum(Size count, const std::function<double(Size)>& task) {
  if (count == 1) return task(0);
  std::vector<double> parts(count);
  parallel_for(count, [&](Size index) { parts[index] = task(index); });
  return std::accumulate(parts.begin(), parts.end(), 0.0);
}

Buffer& workspace() { return own_memory->workspace; }
Buffer& scratch() { return own_memory->scratch; }

int thread_count() { return threads; }

int available_threads() { return depth > 0 && outer->next < outer->count ? 1 : threads; }

void set_thread_count(int count) {
  require(count >= 1, "there must be at least one thread");
  threads = count;
  process().pool.reset();
}

Size largest_workspace() {
  Size largest = 0;
  for (const ThreadMemory& each : process().pool->memories) {
    largest = std::max(largest, each.workspace.bytes() + each.scratch.bytes());
  }
  return largest;
}

void release_workspaces() {
  for (ThreadMemory& each : process().pool->memories) each = ThreadMemory();
}

}  // namespace mso
