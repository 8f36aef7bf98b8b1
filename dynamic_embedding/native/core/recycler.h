#pragma once

#include <algorithm>
#include <list>
#include <mutex>
#include <unordered_map>

#include "pages.h"

namespace de {

// Keeps the large buffers of one step for the next. The C library gives many of them back to the
// system, which must then zero them and map them again, page by page.
class Recycler {
 public:
  // Smaller buffers are not worth it.
  static constexpr size_t kLeastBytes = 64 << 10;

  explicit Recycler(size_t most_idle_bytes) : most_idle_bytes_(most_idle_bytes) {}

  // Returns memory that begins on a cache line, and may hold anything.
  char* Take(size_t bytes) {
    const size_t room = RoomFor(bytes);
    std::lock_guard lock(mutex_);
    const auto fits = [room](const Buffer& buffer) { return buffer.room == room; };
    auto buffer = std::find_if(idle_.begin(), idle_.end(), fits);
    if (buffer == idle_.end()) {
      buffer = idle_.insert(idle_.begin(), {Pages(room, kHugePage), room});
      buffer->pages.PreferHugePages(bytes / kHugePage * kHugePage);
      idle_bytes_ += room;
    }
    places_[buffer->pages.data()] = buffer;
    taken_.splice(taken_.begin(), idle_, buffer);
    idle_bytes_ -= room;
    return buffer->pages.data();
  }

  // Takes back what `Take` returned, and frees the buffers that have been idle longest.
  void Give(void* data) {
    std::list<Buffer> freed;  // After the lock is released.
    std::lock_guard lock(mutex_);
    const auto buffer = places_.extract(data).mapped();
    if (buffer->room > most_idle_bytes_) return freed.splice(freed.begin(), taken_, buffer);
    idle_.splice(idle_.begin(), taken_, buffer);
    for (idle_bytes_ += buffer->room; idle_bytes_ > most_idle_bytes_;) {
      idle_bytes_ -= idle_.back().room;
      freed.splice(freed.begin(), idle_, std::prev(idle_.end()));
    }
  }

  size_t idle_bytes() const {
    std::lock_guard lock(mutex_);
    return idle_bytes_;
  }

 private:
  struct Buffer {
    Pages pages;
    size_t room;
  };

  // Sizes vary a little from step to step, so they are rounded up by at most a quarter.
  static size_t RoomFor(size_t bytes) {
    size_t unit = kLeastBytes / 4;
    while (unit <= bytes / 8) unit *= 2;
    return (bytes + unit - 1) / unit * unit;
  }

  const size_t most_idle_bytes_;
  mutable std::mutex mutex_;
  std::list<Buffer> idle_, taken_;  // The latest first.
  std::unordered_map<void*, std::list<Buffer>::iterator> places_;
  size_t idle_bytes_ = 0;
};

}  // namespace de
