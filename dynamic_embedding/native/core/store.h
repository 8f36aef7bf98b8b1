#pragma once

#include <deque>

#include "column.h"
#include "eviction_queue.h"
#include "journal.h"
#include "snapshot.h"
#include "workers.h"

namespace de {

// Which rows a store keeps.
struct Retention {
  enum class Order { kNone, kLeastRecent, kLeastFrequent };

  Order order = Order::kNone;  // With kNone, usage is not recorded and all rows stay.
  size_t max_rows = kNoRow;
  uint64_t ttl_steps = 0;  // Zero turns it off.
};

// Keys with densely numbered rows, their usage, and their changes. It takes no lock.
class Store {
 public:
  explicit Store(Retention retention, bool has_ids = false)
      : retention_(retention), has_ids_(has_ids) {}

  size_t size() const { return size_; }
  size_t bytes() const;
  Key key(Row row) const { return *keys_[row]; }
  bool has_usage() const { return retention_.order != Retention::Order::kNone; }
  Usage usage(Row row) const { return *usage_[row]; }
  bool has_ids() const { return has_ids_; }
  const std::string& id(Row row) const { return ids_[row]; }
  size_t id_bytes() const { return id_bytes_; }
  // Returns the string that the row had, which for a new row is empty.
  std::string SetId(Row row, std::string id);
  const Index& index() const { return index_; }
  const Journal& journal() const { return journal_; }
  std::vector<ValueColumn>& columns() { return columns_; }
  const std::vector<ValueColumn>& columns() const { return columns_; }

  // The row of each key, or kNoRow.
  std::vector<Row> Find(Keys keys, const Workers& workers = {}) const;
  // Writes a row for the keys at `places`, adding those that are new; if it throws it adds none.
  // The caller fills the new rows' columns, and passes them to Touch or EndStep.
  void Insert(Keys keys, const std::vector<size_t>& places, Row* rows, const Workers& workers = {});
  // Takes back the newest rows, before they are touched.
  void Truncate(size_t rows);
  // Records a write outside a step.
  void Touch(Row row, Usage usage);
  // Records that step `now` used `rows`, where kNoRow stands for none and those from `first_new` on
  // start at `first_count`. Then evicts, and returns how many rows left.
  size_t EndStep(const std::vector<Row>& rows, size_t first_new, uint64_t first_count, uint64_t now,
                 const Workers& workers);
  // Evicts down to `rows`, and returns how many left.
  size_t Restrict(size_t rows, const Workers& workers);
  void Remove(Keys keys);
  // Removing in two parts, of which only the first can run out of memory.
  struct Scratch {
    std::vector<Row> holes, movers;
    std::vector<bool> gone;  // By distance from the last row.
  };
  Scratch PrepareToErase(size_t count);
  void Erase(Keys keys, Scratch scratch, const Workers& workers = {});
  // Frees the memory that so many rows do not need.
  void Shrink(size_t rows);
  // The queues only save time: the next eviction fills them again.
  void ForgetQueues();
  void Clear();
  void StartJournal() { journal_ = Journal(size_); }
  void StopJournal() { journal_ = Journal(); }

  // The rest is in snapshot.cc. Removing preserves rows itself; whoever writes them must do so.

  std::unique_ptr<Snapshot> TakeSnapshot(bool changed_only) const;
  // The one in force, if any. One thread may take rows from it while others read the store.
  std::unique_ptr<Snapshot>& snapshot() const { return snapshot_; }
  // Copies those of `rows` that are due. It never throws, and kNoRow stands for none.
  void Preserve(Span<const Row> rows);
  void PreserveAll();
  // Returns so many of the rows that are due, which they then no longer are.
  std::vector<Row> TakeDue(size_t count) const;

 private:
  static constexpr uint64_t kNoStep = ~uint64_t{0};

  // An order of eviction: a row's standing is the part of its usage under `mask`.
  struct Ranking {
    uint64_t mask;
    EvictionQueue queue = {};
    size_t most_entries = 0;
  };

  void Enqueue(Usage usage, Key key);
  // Queues about the lowest eighth of the rows, `wanted` more, and all below `least_horizon`.
  void Refill(Ranking& ranking, size_t wanted, uint64_t least_horizon, uint64_t spared_step);
  void Expire(uint64_t now, const Workers& workers);
  // Rows last used in `spared_step` leave only when no other is left.
  void EvictTo(size_t rows, uint64_t spared_step, const Workers& workers);
  void Evict(const Ranking& ranking, EvictionQueue::Batch batch, const Workers& workers);

  Retention retention_;
  bool has_ids_;
  size_t size_ = 0;
  Index index_;
  Column<Key> keys_{1};
  Column<Usage> usage_{1};
  std::vector<ValueColumn> columns_;
  std::deque<std::string> ids_;
  size_t id_bytes_ = 0;
  Journal journal_;
  mutable std::unique_ptr<Snapshot> snapshot_;
  Ranking by_age_{Usage::kMostStep}, by_count_{~uint64_t{0}};
};

}  // namespace de
