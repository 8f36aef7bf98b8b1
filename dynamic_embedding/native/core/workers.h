#pragma once

#include <functional>

#include "base.h"

namespace de {

// Spreads loops over a thread pool that someone else owns. The caller works too and waits only for
// tasks that have begun, so loops may nest, hold locks and share a busy pool.
class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Workers() = default;
  Workers(size_t threads, Schedule schedule) : threads_(threads), schedule_(std::move(schedule)) {}

  size_t threads() const { return threads_; }

  // Calls `task(i)` for each i below `count`, and rethrows the first exception.
  void ForEach(size_t count, const std::function<void(size_t)>& task) const;

  // Calls `task(start, size)` over `count` rows of `width` floats, in pieces worth a thread.
  void ForRows(size_t count, size_t width, const std::function<void(size_t, size_t)>& task) const;

 private:
  size_t threads_ = 1;
  Schedule schedule_;
};

}  // namespace de
