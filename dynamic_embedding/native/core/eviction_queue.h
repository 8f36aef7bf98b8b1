#pragma once

#include <algorithm>
#include <limits>
#include <map>

#include "base.h"

namespace de {

// The keys that are next to leave a table, by standing and then by key.
//
// Only keys below a horizon are queued, so using a row usually costs one comparison. Entries are
// not withdrawn when a row is used again or removed: whoever pops them checks that they still hold.
class EvictionQueue {
 public:
  using Standing = uint64_t;
  static constexpr Standing kHighest = std::numeric_limits<Standing>::max();

  struct Batch {
    Standing standing = 0;
    std::vector<Key> keys;
  };

  Standing horizon() const { return horizon_; }
  size_t size() const { return size_; }

  // Empties the queue. The caller then adds every row.
  void Reset(Standing horizon = 0) {
    buckets_.clear();
    size_ = 0;
    horizon_ = horizon;
  }

  void Add(Standing standing, Key key) {
    if (standing >= horizon_) return;
    auto bucket = buckets_.upper_bound({standing, key});
    if (bucket == buckets_.begin() || (--bucket)->first.first != standing) {
      bucket = buckets_.insert({{standing, std::numeric_limits<Key>::min()}, {}});
    }
    bucket->second.push_back(key);
    ++size_;
  }

  // Takes up to `most` of the first keys, all of one standing below `limit`; or none.
  Batch Pop(size_t most, Standing limit = kHighest) {
    if (buckets_.empty() || buckets_.begin()->first.first >= limit) return {};
    const auto first = buckets_.begin();
    std::vector<Key>& keys = first->second;
    // Halving keeps the work of many small pops from one large bucket linear.
    while (keys.size() > most) {
      const auto cut = keys.begin() + std::max(most, keys.size() / 2);
      std::nth_element(keys.begin(), cut, keys.end());
      buckets_.insert(std::next(first), {{first->first.first, *cut}, {cut, keys.end()}});
      keys.erase(cut, keys.end());
    }
    Batch batch{first->first.first, std::move(keys)};
    buckets_.erase(first);
    size_ -= batch.keys.size();
    return batch;
  }

 private:
  // By standing, and by the least key that belongs in the bucket.
  std::multimap<std::pair<Standing, Key>, std::vector<Key>> buckets_;
  size_t size_ = 0;
  Standing horizon_ = 0;
};

}  // namespace de
