#pragma once

#include <memory>

#include "hash.h"
#include "pages.h"

namespace de {

using Row = uint32_t;
constexpr Row kNoRow = ~Row{0};

// Maps keys to row numbers: linear probing in segments of one huge page, found through a directory
// of the hash's top bits. A full segment splits alone, so growth never stalls on the whole index.
class Index {
 public:
  Index();

  // Writes the row of each key, or kNoRow.
  void Find(Keys keys, Row* rows) const;
  void Prefetch(Key key) const;
  // Returns the row of `key`, which becomes `row` if it had none.
  Row Insert(Key key, Row row);
  // Gives a key that is present another row.
  void Move(Key key, Row row);
  // Returns the row that `key` had, or kNoRow.
  Row Erase(Key key);
  size_t bytes() const { return segments_ * capacity_ * sizeof(Slot); }

 private:
  struct __attribute__((packed, aligned(4))) Slot {
    Key key;
    Row row_plus_one;  // Zero marks an empty slot, which leaves every key valid.
  };
  struct Segment {
    Pages memory;
    size_t used = 0;
    size_t limit = 0;
    int depth = 0;
  };
  struct Entry {
    Slot* slots;
    std::shared_ptr<Segment> segment;
  };
  static constexpr size_t kNear = 4;
  static constexpr size_t kSegmentSlots = kHugePage / sizeof(Slot);

  size_t EntryOf(uint64_t hash) const { return (hash >> 32) >> (32 - depth_); }
  static size_t Home(uint64_t hash, size_t capacity) {
    return (((hash >> 12) & 0xffffffff) * capacity) >> 32;
  }
  // The slot that holds `key`, or the empty one where it belongs.
  static Slot* Probe(Slot* slots, size_t capacity, uint64_t hash, Key key);
  Slot* Locate(Key key) const;
  void PrefetchHome(Key key) const;
  Entry NewSegment(size_t capacity, int depth);
  void Grow(uint64_t hash);

  IndexHash hash_;
  size_t capacity_ = 64;  // Of every segment: the only one doubles until it can split.
  int depth_ = 0;
  size_t segments_ = 1;
  uint64_t segments_made_ = 0;
  std::vector<Entry> directory_;
};

}  // namespace de
