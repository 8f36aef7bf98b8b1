#include "table.h"

#include <algorithm>
#include <atomic>

#include "cpu.h"

namespace de {
namespace {

constexpr size_t kMaxWidth = 1 << 24;

// The keys that `shard` owns, and where each stands in the batch.
struct Owned {
  Owned(Keys batch, Shard shard) {
    keys.reserve(batch.size / shard.count);
    places.reserve(batch.size / shard.count);
    for (size_t i = 0; i < batch.size; ++i) {
      if (!shard.Owns(batch[i])) continue;
      keys.push_back(batch[i]);
      places.push_back(i);
    }
  }
  std::vector<Key> keys;
  std::vector<size_t> places;
};

size_t CountNonFinite(Span<float> values) {
  size_t count = 0;
  Vectorized([&] {
    size_t found = 0;
    for (float value : values) found += !(std::fabs(value) <= std::numeric_limits<float>::max());
    count = found;
  });
  return count;
}

}  // namespace

Table::Table(std::string name, Initializer initializer, std::vector<float> default_row)
    : name_(std::move(name)), default_row_(std::move(default_row)) {
  Require(dim() >= 1 && dim() <= kMaxWidth, "Table '", name_, "' cannot have width ", dim(), ".");
  Require(initializer.mean.size() == dim(), "Table '", name_, "' has width ", dim(),
          " but an initializer of width ", initializer.mean.size(), ".");
  contents_.initializer = std::move(initializer);
  contents_.columns.emplace_back(dim());
  contents_.fills = {0};
}

std::shared_lock<std::shared_mutex> Table::LockToRead() const {
  std::lock_guard turn(turnstile_);
  return std::shared_lock(mutex_);
}

std::unique_lock<std::shared_mutex> Table::LockToWrite() {
  std::lock_guard turn(turnstile_);
  std::unique_lock lock(mutex_);
  ++version_;
  return lock;
}

Table::Status Table::status() const {
  const auto lock = LockToRead();
  return {contents_.rows, version_};
}

void Table::Read(Keys keys, Missing missing, float* out, const Workers& workers) const {
  const auto lock = LockToRead();
  const Column<float>& weights = contents_.columns[0];
  workers.ForRows(keys.size, dim(), [&](size_t start, size_t count) {
    std::vector<Row> rows(count + kLookahead, kNoRow);
    contents_.index.Find(keys.Slice(start, count), rows.data());
    Vectorized(dim(), [&](auto dim) {
      for (size_t i = 0; i < count; ++i) {
        if (rows[i + kLookahead] != kNoRow) PrefetchRow(weights[rows[i + kLookahead]], dim);
        float* to = out + (start + i) * dim;
        if (rows[i] != kNoRow) {
          CopyRow(to, weights[rows[i]], dim);
        } else if (missing == Missing::kInitialRow) {
          contents_.initializer.Fill(keys[start + i], to, dim);
        } else {
          CopyRow(to, default_row_.data(), dim);
        }
      }
    });
  });
}

void Table::Export(const std::function<std::pair<Key*, float*>(size_t)>& allocate) const {
  const auto lock = LockToRead();
  const auto [keys, weights] = allocate(contents_.rows);
  for (size_t row = 0; row < contents_.rows; ++row) {
    keys[row] = *contents_.keys[row];
    CopyRow(weights + row * dim(), contents_.columns[0][row], dim());
  }
}

size_t Table::Scan(uint64_t version, size_t start, size_t count, Key* keys,
                   const std::vector<Span<float>>& columns) const {
  const auto lock = LockToRead();
  Require(version == version_, "Table '", name_,
          "' changed while it was being saved. Do not train or edit it during a save.");
  Require(start <= contents_.rows && count <= contents_.rows - start &&
              columns.size() <= contents_.columns.size(),
          "Table '", name_, "' does not have the rows or columns asked for.");
  for (size_t i = 0; i < count; ++i) keys[i] = *contents_.keys[start + i];
  size_t non_finite = 0;
  for (size_t c = 0; c < columns.size(); ++c) {
    const Column<float>& column = contents_.columns[c];
    Require(columns[c].size == count * column.width(), "Column ", c, " of table '", name_,
            "' has width ", column.width(), ".");
    Vectorized(column.width(), [&](auto width) {
      for (size_t i = 0; i < count; ++i) CopyRow(&columns[c][i * width], column[start + i], width);
    });
    non_finite += CountNonFinite(columns[c]);
  }
  return non_finite;
}

uint64_t Table::Digest(const Workers& workers) const {
  const auto lock = LockToRead();
  std::atomic<uint64_t> digest{0};
  workers.ForRows(contents_.rows, dim(), [&](size_t start, size_t count) {
    uint64_t sum = 0;
    for (size_t row = start; row < start + count; ++row) {
      uint64_t hash = Mix64(*contents_.keys[row]) + 1;
      for (float weight : Span<float>(contents_.columns[0][row], dim())) {
        uint32_t bits;
        std::memcpy(&bits, &weight, sizeof bits);
        hash = (hash ^ bits) * 0x9e3779b97f4a7c15ULL;
      }
      sum += Mix64(hash);
    }
    digest += sum;
  });
  return digest;
}

void Table::InsertMissing(Keys keys, Row* rows) {
  std::vector<size_t> missing;
  for (size_t i = 0; i < keys.size; ++i) {
    if (rows[i] == kNoRow) missing.push_back(i);
  }
  const size_t before = contents_.rows;
  Require(before + missing.size() < kNoRow, "Table '", name_, "' is full: one rank holds at most ",
          kNoRow - 1, " rows. Use more ranks.");
  contents_.keys.Reserve(before + missing.size());
  for (Column<float>& column : contents_.columns) column.Reserve(before + missing.size());
  try {
    for (size_t m = 0; m < missing.size(); ++m) {
      if (m + kLookahead < missing.size()) contents_.index.Prefetch(keys[missing[m + kLookahead]]);
      const size_t i = missing[m];
      rows[i] = contents_.index.Insert(keys[i], contents_.rows);
      if (rows[i] == contents_.rows) *contents_.keys[contents_.rows++] = keys[i];
    }
  } catch (const std::bad_alloc&) {
    Truncate(before);
    throw;
  }
}

void Table::Truncate(size_t rows) {
  while (contents_.rows > rows) contents_.index.Erase(*contents_.keys[--contents_.rows]);
}

void Table::Upsert(Keys keys, const float* weights, Shard shard) {
  const Owned owned(keys, shard);
  std::vector<Row> rows(owned.keys.size(), kNoRow);
  const auto lock = LockToWrite();
  const size_t before = contents_.rows;
  InsertMissing(owned.keys, rows.data());
  for (size_t i = 0; i < rows.size(); ++i) {
    CopyRow(contents_.columns[0][rows[i]], weights + owned.places[i] * dim(), dim());
  }
  for (size_t c = 1; c < contents_.columns.size(); ++c) {
    for (size_t row = before; row < contents_.rows; ++row) FillState(row, c);
  }
}

void Table::Load(Keys keys, const std::vector<Span<const float>>& columns, Shard shard) {
  const Owned owned(keys, shard);
  std::vector<Row> rows(owned.keys.size(), kNoRow);
  const auto lock = LockToWrite();
  Require(columns.size() == contents_.columns.size(), "Table '", name_, "' has ",
          contents_.columns.size(), " columns, not ", columns.size(), ".");
  for (size_t c = 0; c < columns.size(); ++c) {
    const size_t width = contents_.columns[c].width();
    Require(columns[c].size == keys.size * width || (c > 0 && columns[c].size == 0), "Column ", c,
            " of table '", name_, "' needs ", width, " values for each key.");
  }
  const size_t before = contents_.rows;
  InsertMissing(owned.keys, rows.data());
  if (contents_.rows != before + rows.size()) {
    Truncate(before);
    Require(false, "The rows given to table '", name_, "' hold a key twice.");
  }
  for (size_t c = 0; c < columns.size(); ++c) {
    const Column<float>& column = contents_.columns[c];
    Vectorized(column.width(), [&](auto width) {
      for (size_t i = 0; i < rows.size(); ++i) {
        columns[c].size ? CopyRow(column[rows[i]], &columns[c][owned.places[i] * width], width)
                        : FillState(rows[i], c);
      }
    });
  }
}

void Table::Remove(Keys keys) {
  const auto lock = LockToWrite();
  for (size_t i = 0; i < keys.size; ++i) {
    if (i + kLookahead < keys.size) contents_.index.Prefetch(keys[i + kLookahead]);
    const Row row = contents_.index.Erase(keys[i]);
    if (row == kNoRow) continue;
    // The last row fills the gap, which keeps the numbering dense.
    const Row last = --contents_.rows;
    if (row == last) continue;
    contents_.index.Move(*contents_.keys[row] = *contents_.keys[last], row);
    for (Column<float>& column : contents_.columns) {
      CopyRow(column[row], column[last], column.width());
    }
  }
  contents_.keys.Shrink(contents_.rows);
  for (Column<float>& column : contents_.columns) column.Shrink(contents_.rows);
}

void Table::Clear() {
  const auto lock = LockToWrite();
  contents_.index = Index();
  contents_.rows = 0;
  contents_.keys.Shrink(0);
  for (Column<float>& column : contents_.columns) column.Shrink(0);
}

void Table::ResetState(const std::vector<StateSpec>& state, int64_t trainer) {
  const auto lock = LockToWrite();
  std::vector<Column<float>> columns;
  std::vector<float> fills = {0};
  columns.emplace_back(dim());
  for (const StateSpec& spec : state) {
    Require(spec.width >= 1 && spec.width <= dim(), "Table '", name_,
            "' cannot have optimizer state of width ", spec.width, ".");
    columns.emplace_back(spec.width).Reserve(contents_.rows);
    fills.push_back(spec.fill);
  }
  columns[0] = std::move(contents_.columns[0]);
  contents_.columns = std::move(columns);
  contents_.fills = std::move(fills);
  contents_.trainer = trainer;
  for (size_t c = 1; c < contents_.columns.size(); ++c) {
    for (size_t row = 0; row < contents_.rows; ++row) FillState(row, c);
  }
}

void Table::Swap(Table& other) {
  Require(this != &other && dim() == other.dim(), "Table '", name_,
          "' can trade rows only with another table of its width.");
  const auto first = std::min(this, &other)->LockToWrite();
  const auto second = std::max(this, &other)->LockToWrite();
  std::swap(contents_, other.contents_);
}

}  // namespace de
