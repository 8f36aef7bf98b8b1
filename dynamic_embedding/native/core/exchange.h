// The work between the all-to-alls of a step, for one table:
//
//   lookup:    Route -> requests -> Serve -> replies -> Assemble
//   gradients: Pack -> keys and gradients -> Merge
#pragma once

#include <optional>

#include "rows.h"
#include "table.h"
#include "wire.h"

namespace de {

struct Feature {
  Keys ids;
  std::optional<Key> padding;
  Position* positions;  // Written by Route: where each id stands among the routed keys.
};

struct Routed {
  std::vector<Key> keys;        // Grouped by owner.
  std::vector<int32_t> counts;  // By owner.
};

// Lists the keys that the features of one table need, each once if `unique`.
Routed Route(const std::vector<Feature>& features, bool unique, Shard shard);

// Answers the other ranks' requests for table number `t`. With `unique`, a key that several ask
// for is read once.
void Serve(const Table& table, size_t t, const Messages& requests, const Messages& replies,
           Table::Missing missing, bool unique, Shard shard, const Workers& workers);

// Writes the rows of the routed `keys`: this rank's from the table, the others' from their replies.
void Assemble(const Table& table, size_t t, Keys keys, const Messages& replies,
              Table::Missing missing, Shard shard, float* out, const Workers& workers);

// How many of `keys` each rank owns.
std::vector<int32_t> CountByOwner(Keys keys, Shard shard);

// Copies the keys that other ranks own, and their gradients, into the messages for those ranks.
void Pack(size_t t, Keys keys, Rows gradients, const Messages& messages, Shard shard);

// Joins this rank's gradients for its own keys with those that arrived: one row for each key,
// summed over repeats and averaged over ranks.
class Merge {
 public:
  Merge(size_t t, Keys keys, Rows gradients, const Messages& messages, Shard shard);

  const std::vector<Key>& keys() const { return keys_; }
  void Sum(float* out, const Workers& workers) const;

 private:
  size_t dim_;
  std::vector<Key> keys_;
  std::vector<Position> positions_;
  std::vector<std::vector<float>> widened_;
  std::vector<Addends> addends_;
};

}  // namespace de
