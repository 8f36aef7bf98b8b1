#pragma once

#include "column.h"
#include "cpu.h"
#include "precision.h"

namespace de {

// A column of weights or optimizer state. It takes and gives float32, whatever type it stores.
class ValueColumn {
 public:
  // The rows, for a loop that is compiled for their type and perhaps their width.
  template <class Type, class Width>
  struct View {
    using Stored = typename Type::Stored;
    static constexpr bool kIsFloat32 = std::is_same_v<Type, Float32>;

    Stored* operator[](size_t row) const { return reinterpret_cast<Stored*>(bytes[row]); }

    __attribute__((always_inline)) void Prefetch(size_t row) const {
      PrefetchRow((*this)[row], width);
    }
    void Get(size_t row, float* __restrict to) const {
      const Stored* __restrict from = (*this)[row];
      if constexpr (kIsFloat32) return CopyRow(to, from, width);
      for (size_t i = 0; i < width; ++i) to[i] = Type::Widen(from[i]);
    }
    void Set(size_t row, const float* __restrict from) const {
      Stored* __restrict to = (*this)[row];
      if constexpr (kIsFloat32) return CopyRow(to, from, width);
      for (size_t i = 0; i < width; ++i) to[i] = Type::Nearest(from[i]);
    }
    void Set(size_t row, const float* __restrict from, Noise noise) const {
      Stored* __restrict to = (*this)[row];
      const int count = width;
#pragma GCC unroll 1  // Unrolled first, it would not vectorise.
      for (int i = 0; i < count; ++i) to[i] = Type::Stochastic(from[i], noise[i]);
    }
    void Fill(size_t row, float value) const {
      std::fill_n((*this)[row], size_t{width}, Type::Nearest(value));
    }
    // Another column of this type and width.
    View Of(const ValueColumn& other) const { return {other.bytes_, width}; }
    // `source` has this type and width. It may be this column, with another row.
    void Copy(size_t row, const ValueColumn& source, size_t source_row) const {
      std::memcpy(bytes[row], source.bytes_[source_row], width * sizeof(Stored));
    }
    // Makes a row what it would read as, once set.
    void Round(float* values) const {
      for (size_t i = 0; !kIsFloat32 && i < width; ++i) {
        values[i] = Type::Widen(Type::Nearest(values[i]));
      }
    }

    const Column<char>& bytes;
    Width width;
  };

  ValueColumn(size_t width, ValueType type) : width_(width), type_(type), bytes_(row_bytes()) {}

  size_t width() const { return width_; }
  ValueType type() const { return type_; }
  size_t row_bytes() const { return width_ * (type_ == ValueType::kFloat32 ? 4 : 2); }
  void Reserve(size_t rows) { bytes_.Reserve(rows); }
  void Shrink(size_t rows) { bytes_.Shrink(rows); }
  void ListHugePages(size_t first, size_t end, std::vector<char*>& pages) const {
    bytes_.ListHugePages(first, end, pages);
  }

  // Only for a column of float32.
  float* floats(size_t row) const { return reinterpret_cast<float*>(bytes_[row]); }

  // Calls `work(view)`.
  template <class Work>
  void With(const Work& work) const {
    WithType([&](auto type) { work(View<decltype(type), size_t>{bytes_, width_}); });
  }

  // The same for a hot loop, which `Vectorized` compiles for the CPU and for common widths.
  template <class Loop>
  void Run(const Loop& loop) const {
    WithType([&](auto type) {
      Vectorized(width_,
                 [&](auto width) { loop(View<decltype(type), decltype(width)>{bytes_, width}); });
    });
  }

 private:
  template <class Work>
  void WithType(const Work& work) const {
    if (type_ == ValueType::kFloat32) return work(Float32());
    type_ == ValueType::kBfloat16 ? work(Bfloat16()) : work(Float16());
  }

  size_t width_;
  ValueType type_;
  Column<char> bytes_;
};

}  // namespace de
