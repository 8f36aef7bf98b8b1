#pragma once

#include <algorithm>

#include "pages.h"

namespace de {

// `width` values for each row number, in blocks that never move: growing copies nothing. Only a
// small column moves as it grows, because a model may have hundreds of tiny tables, which should
// not each pay for a block's address space or for huge pages.
template <class T>
class Column {
 public:
  explicit Column(size_t width) : width_(width) {
    while ((row_bytes() << shift_) < 4 * kHugePage) ++shift_;
  }

  size_t width() const { return width_; }

  T* operator[](size_t row) const {
    T* block = reinterpret_cast<T*>(blocks_[row >> shift_].data());
    return block + (row & ((size_t{1} << shift_) - 1)) * width_;
  }

  void Reserve(size_t rows) {
    if (rows <= capacity_) return;
    if (rows * row_bytes() <= kMostSmall) {
      size_t bytes = kLeastSmall;
      while (bytes < rows * row_bytes()) bytes *= 4;
      return MoveTo(Pages(bytes), bytes / row_bytes());
    }
    if (capacity_ < block_rows()) MoveTo(NewBlock(), block_rows());
    for (; capacity_ < rows; capacity_ += block_rows()) blocks_.push_back(NewBlock());
  }

  // Lists an address in each huge page that begins within these rows.
  void ListHugePages(size_t first, size_t end, std::vector<char*>& pages) const {
    if (capacity_ < block_rows()) return;
    for (size_t row = first; row < end; row = (row | (block_rows() - 1)) + 1) {
      const size_t offset = row & (block_rows() - 1);
      const size_t stop = std::min(offset + end - row, block_rows()) * row_bytes();
      size_t at = (offset * row_bytes() + kHugePage - 1) / kHugePage * kHugePage;
      for (; at < stop; at += kHugePage) pages.push_back(blocks_[row >> shift_].data() + at);
    }
  }

  // Frees the blocks that `rows` rows do not need.
  void Shrink(size_t rows) {
    while (!blocks_.empty() && ((blocks_.size() - 1) << shift_) >= rows) blocks_.pop_back();
    capacity_ = std::min(capacity_, blocks_.size() << shift_);
  }

 private:
  static constexpr size_t kLeastSmall = 1 << 10, kMostSmall = kHugePage / 2;

  size_t row_bytes() const { return width_ * sizeof(T); }
  size_t block_rows() const { return size_t{1} << shift_; }

  Pages NewBlock() const {
    Pages block(row_bytes() << shift_);
    block.PreferHugePages();
    return block;
  }

  // Replaces the only block, if there is one, by a larger one for so many rows.
  void MoveTo(Pages block, size_t rows) {
    if (capacity_) std::memcpy(block.data(), blocks_[0].data(), capacity_ * row_bytes());
    blocks_.resize(1);
    blocks_[0] = std::move(block);
    capacity_ = rows;
  }

  size_t width_;
  int shift_ = 0;
  size_t capacity_ = 0;  // In rows.
  std::vector<Pages> blocks_;
};

}  // namespace de
