#pragma once

#include <limits>

#include "hash.h"

namespace de {

// The place of a key among the distinct keys of a batch.
using Position = int32_t;
// The position of an id that has no row, such as padding.
constexpr Position kNowhere = -1;

// Numbers distinct keys in order of first appearance.
class Numbering {
 public:
  explicit Numbering(size_t most_keys) {
    Require(most_keys <= std::numeric_limits<Position>::max() / 2, "A batch of ", most_keys,
            " ids for one table is too large.");
    while ((size_t{1} << (64 - shift_)) < 3 * most_keys) --shift_;
    slots_.assign(size_t{1} << (64 - shift_), kNowhere);
    keys_.reserve(most_keys);
  }

  // Writes each key's position, or kNowhere for those that `skip(key)` holds for.
  template <class Skip>
  void Add(Keys keys, Position* positions, const Skip& skip) {
    constexpr size_t kAhead = 16;
    const IndexHash hash = hash_;
    const int shift = shift_;
    const size_t mask = slots_.size() - 1;
    Position* slots = slots_.data();
    for (size_t i = 0; i < keys.size; ++i) {
      if (i + kAhead < keys.size) __builtin_prefetch(slots + (hash(keys[i + kAhead]) >> shift));
      const Key key = keys[i];
      if (skip(key)) {
        positions[i] = kNowhere;
        continue;
      }
      size_t at = hash(key) >> shift;
      while (slots[at] != kNowhere && keys_[slots[at]] != key) at = (at + 1) & mask;
      if (slots[at] == kNowhere) {
        slots[at] = keys_.size();
        keys_.push_back(key);
      }
      positions[i] = slots[at];
    }
  }
  void Add(Keys keys, Position* positions) {
    Add(keys, positions, [](Key) { return false; });
  }

  std::vector<Key>& keys() { return keys_; }

 private:
  IndexHash hash_;
  int shift_ = 60;
  std::vector<Position> slots_;
  std::vector<Key> keys_;
};

}  // namespace de
