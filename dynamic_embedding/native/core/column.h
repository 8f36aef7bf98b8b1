#pragma once

#include "pages.h"

namespace de {

// `width` values for each row number, in blocks that never move: growing copies nothing.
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
    while ((blocks_.size() << shift_) < rows) {
      blocks_.emplace_back(row_bytes() << shift_);
      if (large_) blocks_.back().PreferHugePages();
    }
    // A model may have hundreds of tiny tables, which should not each pay for huge pages.
    if (!large_ && rows * row_bytes() > kHugePage / 2) {
      large_ = true;
      for (Pages& block : blocks_) block.PreferHugePages();
      blocks_[0].CollapseFirstPage();  // The oldest rows are the most read.
    }
  }

  // Frees the blocks that `rows` rows do not need.
  void Shrink(size_t rows) {
    while (!blocks_.empty() && ((blocks_.size() - 1) << shift_) >= rows) blocks_.pop_back();
  }

 private:
  size_t row_bytes() const { return width_ * sizeof(T); }

  size_t width_;
  int shift_ = 0;
  bool large_ = false;
  std::vector<Pages> blocks_;
};

}  // namespace de
