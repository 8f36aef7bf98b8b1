#pragma once

#include <mutex>
#include <shared_mutex>
#include <string>

#include "column.h"
#include "index.h"
#include "initializer.h"
#include "workers.h"

namespace de {

struct Update;

// A column of optimizer state, and the value that its new rows start from.
struct StateSpec {
  size_t width;
  float fill;
};

// One rank's rows of one embedding table. Every method takes a whole batch and is atomic: readers
// share a lock, writers take it alone.
//
// Rows are numbered densely in order of arrival. Column 0 holds the weights and the others hold
// optimizer state.
class Table {
 public:
  // What a key with no row reads.
  enum class Missing { kInitialRow, kDefaultRow };

  struct Status {
    size_t rows;
    uint64_t version;  // Changes with every write.
  };

  Table(std::string name, Initializer initializer, std::vector<float> default_row);

  const std::string& name() const { return name_; }
  size_t dim() const { return default_row_.size(); }
  Status status() const;

  void Read(Keys keys, Missing missing, float* out, const Workers& workers) const;
  // Copies all keys and weights into the buffers that `allocate(rows)` returns.
  void Export(const std::function<std::pair<Key*, float*>(size_t)>& allocate) const;
  // Copies `count` rows from number `start` on, provided the table is still at `version`.
  // `columns` has a buffer for each leading column. Returns how many values are not finite.
  size_t Scan(uint64_t version, size_t start, size_t count, Key* keys,
              const std::vector<Span<float>>& columns) const;
  // A hash of the keys and weights that does not depend on their order. Zero when empty.
  uint64_t Digest(const Workers& workers) const;

  // Sets weights for the keys that `shard` owns; of repeated keys the last counts.
  void Upsert(Keys keys, const float* weights, Shard shard);
  // Adds rows for the keys that `shard` owns, which must be new. `columns` has an entry for every
  // column; one with no data leaves that state at its starting value.
  void Load(Keys keys, const std::vector<Span<const float>>& columns, Shard shard);
  void Remove(Keys keys);
  void Clear();
  // Replaces all optimizer state. Only updates that name `trainer` are accepted afterwards.
  void ResetState(const std::vector<StateSpec>& state, int64_t trainer);
  // Moves each key's row by its gradient, inserting it first if it is new. Keys are distinct.
  void Apply(Keys keys, const float* gradients, const Update& update, const Workers& workers);
  // Trades rows, state and seed with a table of the same width.
  void Swap(Table& other);

 private:
  struct Contents {
    Initializer initializer;
    Index index;
    Column<Key> keys{1};
    std::vector<Column<float>> columns;
    std::vector<float> fills;  // By column; the weights' entry is unused.
    int64_t trainer = 0;
    size_t rows = 0;
  };

  std::shared_lock<std::shared_mutex> LockToRead() const;
  std::unique_lock<std::shared_mutex> LockToWrite();
  // Gives a row to each key whose entry in `rows` is kNoRow, or to none if it throws. The caller
  // fills the new rows' columns.
  void InsertMissing(Keys keys, Row* rows);
  void Truncate(size_t rows);
  void FillState(Row row, size_t column) const {
    const Column<float>& state = contents_.columns[column];
    std::fill_n(state[row], state.width(), contents_.fills[column]);
  }
  template <class Rule>
  void ApplyRule(const Rule& rule, Keys keys, const float* gradients, const Update& update,
                 const Workers& workers);

  const std::string name_;
  const std::vector<float> default_row_;
  // A waiting writer holds the turnstile, or a steady stream of readers would starve it.
  mutable std::mutex turnstile_;
  mutable std::shared_mutex mutex_;
  uint64_t version_ = 0;
  Contents contents_;
};

}  // namespace de
