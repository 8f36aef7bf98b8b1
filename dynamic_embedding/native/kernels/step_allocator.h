#pragma once

#include "../core/recycler.h"
#include "tensorflow/core/framework/allocator.h"

namespace de {

// Gives TensorFlow the recycled buffers, for the large tensors that every step makes anew.
class StepAllocator : public tensorflow::Allocator {
 public:
  // It is never destroyed, because tensors may outlive the program's statics.
  static StepAllocator* Get() {
    static StepAllocator* const allocator = new StepAllocator;
    return allocator;
  }

  std::string Name() override { return "dynamic_embedding"; }

  void* AllocateRaw(size_t, size_t bytes) override {
    try {
      return recycler_.Take(bytes);
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  }

  void DeallocateRaw(void* data) override { recycler_.Give(data); }

 private:
  static_assert(kCacheLine % kAllocatorAlignment == 0);
  Recycler recycler_{256 << 20};
};

}  // namespace de
