// Vocabulary shared by the core. Nothing under core/ includes a TensorFlow header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace de {

using Key = int64_t;

template <class T>
struct Span {
  T* data = nullptr;
  size_t size = 0;

  Span() = default;
  Span(T* data, size_t size) : data(data), size(size) {}
  template <class U>
  Span(const std::vector<U>& items) : data(items.data()), size(items.size()) {}

  T& operator[](size_t i) const { return data[i]; }
  T* begin() const { return data; }
  T* end() const { return data + size; }
  Span Slice(size_t start, size_t count) const { return {data + start, count}; }
};

using Keys = Span<const Key>;

// Throws std::invalid_argument, with the parts joined as its message, unless `condition` holds.
template <class... Parts>
void Require(bool condition, const Parts&... parts) {
  if (__builtin_expect(condition, true)) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace de
