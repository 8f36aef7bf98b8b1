#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

#include "base.h"

namespace de {

constexpr size_t kCacheLine = 64, kHugePage = 2 << 20;

// Zeroed memory that begins on a cache line. Large pieces come straight from the system, cost
// nothing until touched, and go back when freed.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes, size_t most_from_heap = kHugePage / 8) {
    if (kUseHeap || bytes <= most_from_heap) {
      bytes = (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
      data_ = static_cast<char*>(std::aligned_alloc(kCacheLine, bytes));
      if (!data_) throw std::bad_alloc();
      std::memset(data_, 0, bytes);
      return;
    }
    mapped_ = (bytes + kHugePage - 1) / kHugePage * kHugePage;
    void* region = mmap(nullptr, mapped_ + kHugePage, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (region == MAP_FAILED) throw std::bad_alloc();
    const size_t lead = -reinterpret_cast<uintptr_t>(region) % kHugePage;
    data_ = static_cast<char*>(region) + lead;
    if (lead) munmap(region, lead);
    munmap(data_ + mapped_, kHugePage - lead);
  }
  Pages(Pages&& other) noexcept { *this = std::move(other); }
  Pages& operator=(Pages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(mapped_, other.mapped_);
    return *this;
  }
  ~Pages() { mapped_ ? void(munmap(data_, mapped_)) : std::free(data_); }

  char* data() const { return data_; }

  // Random reads of a large table spend much of their time on address translation without this.
  void PreferHugePages() { PreferHugePages(mapped_); }
  // For only the first `bytes`, which must be whole pages.
  void PreferHugePages(size_t bytes) {
#ifdef MADV_HUGEPAGE
    if (mapped_) madvise(data_, bytes, MADV_HUGEPAGE);
#endif
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr bool kUseHeap = true;  // The sanitizer guards only the heap.
#else
  static constexpr bool kUseHeap = false;
#endif
  char* data_ = nullptr;
  size_t mapped_ = 0;
};

}  // namespace de
