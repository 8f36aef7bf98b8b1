#include "store.h"

#include "cpu.h"

namespace de {

size_t Store::bytes() const {
  size_t row_bytes = sizeof(Key) + has_usage() * sizeof(Usage) + has_ids_ * sizeof(std::string);
  for (const ValueColumn& column : columns_) row_bytes += column.row_bytes();
  const size_t queued = by_age_.queue.size() + by_count_.queue.size();
  return size_ * row_bytes + id_bytes_ + index_.bytes() + journal_.bytes() + queued * sizeof(Key);
}

std::string Store::SetId(Row row, std::string id) {
  id_bytes_ += id.size() - ids_[row].size();
  return std::exchange(ids_[row], std::move(id));
}

std::vector<Row> Store::Find(Keys keys, const Workers& workers) const {
  std::vector<Row> rows(keys.size);
  workers.ForRows(keys.size, 1, [&](size_t start, size_t count) {
    index_.Find(keys.Slice(start, count), rows.data() + start);
  });
  return rows;
}

void Store::Insert(Keys keys, const std::vector<size_t>& places, Row* rows,
                   const Workers& workers) {
  const size_t before = size_, most = size_ + places.size();
  Require(most < kNoRow, "A table is full: one rank holds at most ", kNoRow - 1,
          " rows. Use more ranks.");
  keys_.Reserve(most);
  if (has_usage()) usage_.Reserve(most);
  for (ValueColumn& column : columns_) column.Reserve(most);
  const auto number_keys = [&] {
    for (size_t p = 0; p < places.size(); ++p) {
      if (p + kLookahead < places.size()) index_.Prefetch(keys[places[p + kLookahead]]);
      const size_t i = places[p];
      rows[i] = index_.Insert(keys[i], size_);
      if (rows[i] == size_) *keys_[size_++] = keys[i];
    }
  };
  // Only one thread can number the keys, so the others touch the new rows' pages meanwhile. Later,
  // two threads would often come to one page together, and the system would zero one for each.
  std::vector<char*> fresh;
  if (workers.threads() > 1) {
    for (const ValueColumn& column : columns_) column.ListHugePages(before, most, fresh);
  }
  try {
    workers.ForEach(1 + fresh.size(),
                    [&](size_t task) { task == 0 ? number_keys() : void(*fresh[task - 1] = 0); });
    journal_.Resize(size_);
    if (has_ids_) ids_.resize(size_);
  } catch (const std::bad_alloc&) {
    Truncate(before);
    throw;
  }
  for (size_t row = before; has_usage() && row < size_; ++row) *usage_[row] = {};
}

void Store::Truncate(size_t rows) {
  while (size_ > rows) index_.Erase(*keys_[--size_]);
  for (; ids_.size() > rows; ids_.pop_back()) id_bytes_ -= ids_.back().size();
  journal_.Resize(size_);
}

void Store::Touch(Row row, Usage usage) {
  journal_.Change(row);
  if (!has_usage()) return;
  *usage_[row] = usage;
  try {
    Enqueue(usage, key(row));
  } catch (const std::bad_alloc&) {
    ForgetQueues();
  }
}

void Store::Remove(Keys keys) {
  Erase(keys, PrepareToErase(keys.size));
  Shrink(size_);
}

Store::Scratch Store::PrepareToErase(size_t count) {
  Scratch scratch;
  scratch.holes.reserve(count);
  scratch.movers.reserve(count);
  scratch.gone.resize(count);
  journal_.ReserveRemovals(count);
  return scratch;
}

void Store::Erase(Keys keys, Scratch scratch, const Workers& workers) {
  std::vector<Row>&holes = scratch.holes, &movers = scratch.movers;
  std::vector<bool>& gone = scratch.gone;
  for (size_t i = 0; i < keys.size; ++i) {
    if (i + kLookahead < keys.size) index_.Prefetch(keys[i + kLookahead]);
    const Row row = index_.Erase(keys[i]);
    if (row == kNoRow) continue;
    journal_.Remove(row, keys[i]);
    holes.push_back(row);
    if (size_ - 1 - row < gone.size()) gone[size_ - 1 - row] = true;
  }
  Preserve(holes);
  for (size_t i = 0; has_ids_ && i < holes.size(); ++i) SetId(holes[i], {});
  // The last rows fill the gaps, which keeps the numbering dense.
  const size_t kept = size_ - holes.size();
  for (size_t row = kept; row < size_; ++row) {
    if (!gone[size_ - 1 - row]) movers.push_back(row);
  }
  holes.erase(std::remove_if(holes.begin(), holes.end(), [=](Row row) { return row >= kept; }),
              holes.end());
  // Task 0 moves what is not in a column of floats.
  const auto move = [&](size_t task) {
    const auto ahead = [&](size_t i) { return std::min(i + kLookahead, holes.size() - 1); };
    if (task > 0) {
      const ValueColumn& column = columns_[task - 1];
      return column.Run([&](auto values) {
        for (size_t i = 0; i < holes.size(); ++i) {
          values.Prefetch(holes[ahead(i)]);
          values.Copy(holes[i], column, movers[i]);
        }
      });
    }
    for (size_t i = 0; i < holes.size(); ++i) {
      index_.Prefetch(key(movers[ahead(i)]));
      __builtin_prefetch(keys_[holes[ahead(i)]]);
      index_.Move(*keys_[holes[i]] = key(movers[i]), holes[i]);
      if (has_usage()) *usage_[holes[i]] = usage(movers[i]);
      if (has_ids_) ids_[holes[i]].swap(ids_[movers[i]]);
      journal_.Move(movers[i], holes[i]);
      if (snapshot_) snapshot_->Move(movers[i], holes[i]);
    }
  };
  (holes.size() < 1000 ? Workers() : workers).ForEach(1 + columns_.size(), move);
  journal_.Resize(size_ = kept);
  if (has_ids_) ids_.resize(kept);
}

void Store::Shrink(size_t rows) {
  keys_.Shrink(rows);
  usage_.Shrink(rows);
  for (ValueColumn& column : columns_) column.Shrink(rows);
}

void Store::Clear() {
  PreserveAll();
  index_ = Index();
  ids_.clear();
  id_bytes_ = 0;
  Shrink(size_ = 0);
  StopJournal();
  ForgetQueues();
}

void Store::ForgetQueues() {
  by_age_.queue.Reset();
  by_count_.queue.Reset();
}

}  // namespace de
