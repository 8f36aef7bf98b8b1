#include "workers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

namespace de {
namespace {

// Outlives the call that made it, because a helper may start after all tasks are done.
struct Loop {
  Loop(size_t count, const std::function<void(size_t)>* task) : count(count), task(task) {}

  void Work() {
    for (size_t i; (i = next.fetch_add(1)) < count;) {
      std::exception_ptr thrown;
      try {
        (*task)(i);
      } catch (...) {
        thrown = std::current_exception();
      }
      std::lock_guard lock(mutex);
      if (!error) error = thrown;
      thrown = nullptr;
      if (++finished == count) done.notify_one();
    }
  }

  const size_t count;
  const std::function<void(size_t)>* const task;
  std::atomic<size_t> next{0};
  std::mutex mutex;
  std::condition_variable done;
  std::atomic<size_t> finished{0};
  std::exception_ptr error;
};

}  // namespace

void Workers::ForEach(size_t count, const std::function<void(size_t)>& task) const {
  if (count <= 1 || threads_ <= 1) {
    for (size_t i = 0; i < count; ++i) task(i);
    return;
  }
  auto loop = std::make_shared<Loop>(count, &task);
  for (size_t i = 1; i < std::min(count, threads_); ++i) schedule_([loop] { loop->Work(); });
  loop->Work();
  // The last tasks usually end sooner than a sleeping thread would wake.
  const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (loop->finished != count && std::chrono::steady_clock::now() < patience) {
    std::this_thread::yield();
  }
  std::unique_lock lock(loop->mutex);
  loop->done.wait(lock, [&] { return loop->finished == count; });
  if (std::exception_ptr error = std::move(loop->error)) std::rethrow_exception(error);
}

void Workers::ForRows(size_t count, size_t width,
                      const std::function<void(size_t, size_t)>& task) const {
  const size_t piece = std::clamp<size_t>((1 << 16) / std::max<size_t>(width, 1), 64, 4096);
  ForEach((count + piece - 1) / piece,
          [&](size_t i) { task(i * piece, std::min(piece, count - i * piece)); });
}

}  // namespace de
