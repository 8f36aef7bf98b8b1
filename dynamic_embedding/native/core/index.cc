#include "index.h"

#include <algorithm>

namespace de {

Index::Index() { directory_.push_back(NewSegment(capacity_, 0)); }

inline Index::Slot* Index::Probe(Slot* slots, size_t capacity, uint64_t hash, Key key) {
  size_t at = Home(hash, capacity);
  while (slots[at].key != key && slots[at].row_plus_one) at = at + 1 == capacity ? 0 : at + 1;
  return slots + at;
}

inline Index::Slot* Index::Locate(Key key) const {
  const uint64_t hash = hash_(key);
  return Probe(directory_[EntryOf(hash)].slots, capacity_, hash, key);
}

__attribute__((always_inline)) inline void Index::PrefetchHome(Key key) const {
  const uint64_t hash = hash_(key);
  const Slot* home = directory_[EntryOf(hash)].slots + Home(hash, capacity_);
  __builtin_prefetch(home);
  __builtin_prefetch(reinterpret_cast<const char*>(home) + kNear * sizeof(Slot) - 1);
}

void Index::Prefetch(Key key) const { PrefetchHome(key); }

void Index::Find(Keys keys, Row* rows) const {
  constexpr size_t kAhead = 24;
  for (size_t i = 0; i < std::min(kAhead, keys.size); ++i) PrefetchHome(keys[i]);
  for (size_t i = 0; i < keys.size; ++i) {
    if (i + kAhead < keys.size) PrefetchHome(keys[i + kAhead]);
    const Key key = keys[i];
    const uint64_t hash = hash_(key);
    Slot* slots = directory_[EntryOf(hash)].slots;
    // Nearly every key is in one of its first slots, but which is unpredictable: look at all.
    Row found = 0;
    for (const Slot& slot :
         Span<Slot>(slots + std::min(Home(hash, capacity_), capacity_ - kNear), kNear)) {
      found |= slot.row_plus_one & -Row{slot.key == key};
    }
    rows[i] = (found ? found : Probe(slots, capacity_, hash, key)->row_plus_one) - 1;
  }
}

Row Index::Insert(Key key, Row row) {
  const uint64_t hash = hash_(key);
  for (;;) {
    const Entry& entry = directory_[EntryOf(hash)];
    Slot* slot = Probe(entry.slots, capacity_, hash, key);
    if (slot->row_plus_one) return slot->row_plus_one - 1;
    if (entry.segment->used < entry.segment->limit) {
      ++entry.segment->used;
      *slot = {key, row + 1};
      return row;
    }
    Grow(hash);
  }
}

void Index::Move(Key key, Row row) { Locate(key)->row_plus_one = row + 1; }

Row Index::Erase(Key key) {
  const Entry& entry = directory_[EntryOf(hash_(key))];
  Slot* slots = entry.slots;
  size_t hole = Locate(key) - slots;
  const Row row = slots[hole].row_plus_one - 1;
  if (row == kNoRow) return row;
  // Pull later keys of the run into the hole, so that no tombstone is needed.
  const auto distance = [&](size_t from, size_t to) {
    return to >= from ? to - from : to + capacity_ - from;
  };
  for (size_t at = hole; slots[at = at + 1 == capacity_ ? 0 : at + 1].row_plus_one;) {
    if (distance(Home(hash_(slots[at].key), capacity_), at) >= distance(hole, at)) {
      slots[hole] = slots[at];
      hole = at;
    }
  }
  slots[hole] = {0, 0};
  --entry.segment->used;
  return row;
}

Index::Entry Index::NewSegment(size_t capacity, int depth) {
  auto segment = std::make_shared<Segment>();
  segment->memory = Pages(capacity * sizeof(Slot));
  if (capacity >= kSegmentSlots / 4) segment->memory.PreferHugePages();
  // Segments fill at the same pace; unequal limits keep them from splitting in the same step.
  segment->limit = capacity * (450 + Mix64(segments_made_++) % 250) / 1000;
  segment->depth = depth;
  return {reinterpret_cast<Slot*>(segment->memory.data()), segment};
}

void Index::Grow(uint64_t hash) {
  const Entry old = directory_[EntryOf(hash)];
  const bool splits = capacity_ == kSegmentSlots;
  const size_t capacity = 3 * capacity_ > kSegmentSlots ? kSegmentSlots : 2 * capacity_;
  const int depth = old.segment->depth + splits;
  const Entry low = NewSegment(capacity, depth);
  const Entry high = splits ? NewSegment(capacity, depth) : low;
  const Entry* halves[] = {&low, &high};
  for (const Slot& slot : Span<Slot>(old.slots, capacity_)) {
    if (!slot.row_plus_one) continue;
    const uint64_t slot_hash = hash_(slot.key);
    const Entry& half = *halves[(slot_hash >> (63 - old.segment->depth)) & 1];
    *Probe(half.slots, capacity, slot_hash, slot.key) = slot;
    ++half.segment->used;
  }
  if (depth > depth_) {
    std::vector<Entry> doubled;
    for (const Entry& entry : directory_) doubled.insert(doubled.end(), 2, entry);
    directory_.swap(doubled);
    ++depth_;
  }
  const size_t span = size_t{1} << (depth_ - old.segment->depth);
  const size_t first = EntryOf(hash) & ~(span - 1);
  for (size_t i = 0; i < span; ++i) directory_[first + i] = *halves[2 * i >= span];
  capacity_ = capacity;
  segments_ += splits;
}

}  // namespace de
