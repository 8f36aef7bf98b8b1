#include "table.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "cpu.h"

namespace de {
namespace {

constexpr size_t kMaxWidth = 1 << 24;

std::vector<size_t> PlacesWithNoRow(const std::vector<Row>& rows) {
  std::vector<size_t> places(rows.size());
  size_t count = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    places[count] = i;
    count += rows[i] == kNoRow;
  }
  places.resize(count);
  return places;
}

template <class Type>
void RequireInRange(const std::string& table, Span<const float> values) {
  for (const float value : values) {
    if (std::fabs(value) < Type::kLeastInfinite || !std::isfinite(value)) continue;
    Require(false, "Table '", table, "' stores ", Type::kName, ", which cannot hold ", value,
            ". Use value_dtype=\"float32\".");
  }
}

}  // namespace

Table::Owned::Owned(Keys batch, Shard shard) {
  keys.reserve(batch.size / shard.count);
  places.reserve(batch.size / shard.count);
  for (size_t i = 0; i < batch.size; ++i) {
    if (!shard.Owns(batch[i])) continue;
    keys.push_back(batch[i]);
    places.push_back(i);
  }
}

Table::Table(std::string name, Initializer initializer, std::vector<float> default_row,
             Limits limits, uint64_t step)
    : name_(std::move(name)),
      default_row_(std::move(default_row)),
      admit_after_(limits.admit_after),
      contents_{std::move(initializer),
                Store(limits.retention, limits.store_ids),
                Store({Retention::Order::kLeastRecent, limits.max_counters}),
                {},
                step} {
  Require(dim() >= 1 && dim() <= kMaxWidth, "Table '", name_, "' cannot have width ", dim(), ".");
  Require(contents_.initializer.mean.size() == dim(), "Table '", name_, "' has width ", dim(),
          " but an initializer of width ", contents_.initializer.mean.size(), ".");
  Require(step < Usage::kMostStep, "Table '", name_, "' cannot be at step ", step, ".");
  contents_.rows.columns().emplace_back(dim(), limits.value_type);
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

Table::Write::Write(std::vector<Table*> tables) {
  std::sort(tables.begin(), tables.end());  // Locks are taken in the order of their addresses.
  if (const auto twice = std::adjacent_find(tables.begin(), tables.end()); twice != tables.end()) {
    Require(false, "Table '", (*twice)->name_, "' is given twice.");
  }
  locked_.reserve(tables.size());
  for (Table* table : tables) {
    auto lock = table->LockToWrite();
    locked_.push_back(
        {table, std::move(lock), table->store(kRows).size(), table->store(kCounters).size()});
  }
}

Table::Write::~Write() {
  if (kept_) return;
  for (const Locked& locked : locked_) {
    locked.table->store(kRows).Truncate(locked.rows);
    locked.table->store(kCounters).Truncate(locked.counters);
  }
}

Table::Status Table::status(Part part) const {
  const auto lock = LockToRead();
  const Journal& journal = store(part).journal();
  return {store(part).size(),
          version_,
          contents_.baseline,
          journal.changed_count(),
          journal.removed().size(),
          contents_.step,
          store(part).bytes(),
          inserted_,
          evicted_};
}

void Table::Read(Keys keys, Missing missing, float* out, const Workers& workers,
                 bool* found) const {
  const auto lock = LockToRead();
  std::vector<Row> all_rows(keys.size);
  workers.ForRows(keys.size, dim(), [&](size_t start, size_t count) {
    Row* const rows = all_rows.data() + start;
    contents_.rows.index().Find(keys.Slice(start, count), rows);
    for (size_t i = 0; found && i < count; ++i) found[start + i] = rows[i] != kNoRow;
    weights().Run([&](auto stored) {
      const auto dim = stored.width;
      for (size_t i = 0; i < count; ++i) {
        const Row ahead = rows[std::min(i + kLookahead, count - 1)];
        if (ahead != kNoRow) stored.Prefetch(ahead);
        float* to = out + (start + i) * dim;
        if (rows[i] != kNoRow) {
          stored.Get(rows[i], to);
        } else if (missing == Missing::kInitialRow) {
          contents_.initializer.Fill(keys[start + i], to, dim);
          stored.Round(to);
        } else {
          CopyRow(to, default_row_.data(), dim);
        }
      }
    });
  });
  if (missing == Missing::kInitialRow) last_search_.Keep(version_, keys, std::move(all_rows));
}

std::vector<std::string> Table::Export(
    const std::function<std::pair<Key*, float*>(size_t)>& allocate) const {
  const auto lock = LockToRead();
  const Store& rows = contents_.rows;
  const auto [keys, out] = allocate(rows.size());
  std::vector<std::string> ids;
  for (size_t row = 0; row < rows.size(); ++row) {
    keys[row] = rows.key(row);
    weights().With([&, to = out + row * dim()](auto stored) { stored.Get(row, to); });
    if (rows.has_ids()) ids.push_back(rows.id(row));
  }
  return ids;
}

std::vector<std::string> Table::IdsOf(Keys keys) const {
  const auto lock = LockToRead();
  const Store& store = contents_.rows;
  Require(store.has_ids(), "Table '", name_, "' does not keep its strings. Pass store_ids=True.");
  std::vector<std::string> ids;
  for (const Row row : store.Find(keys)) ids.push_back(row == kNoRow ? "" : store.id(row));
  return ids;
}

void Table::RequireIds(size_t ids, size_t keys) const {
  Require(ids == keys || !contents_.rows.has_ids(), "Table '", name_,
          "' has store_ids=True, so its rows must come with their strings, and not with hashes.");
}

uint64_t Table::Digest(const Workers& workers) const {
  const auto lock = LockToRead();
  const Store& rows = contents_.rows;
  std::atomic<uint64_t> digest{0};
  workers.ForRows(rows.size(), dim(), [&](size_t start, size_t count) {
    uint64_t sum = 0;
    std::vector<float> values(dim());
    for (size_t row = start; row < start + count; ++row) {
      weights().With([&](auto stored) { stored.Get(row, values.data()); });
      uint64_t hash = Mix64(rows.key(row)) + 1;
      for (float value : values) hash = (hash ^ BitsOf(value)) * 0x9e3779b97f4a7c15ULL;
      sum += Mix64(hash);
    }
    digest += sum;
  });
  return digest;
}

size_t Table::Uncounted() const {
  const auto lock = LockToRead();
  const Store& rows = contents_.rows;
  if (!rows.has_usage()) return rows.size();
  size_t count = 0;
  for (size_t row = 0; row < rows.size(); ++row) count += rows.usage(row).count() == 0;
  return count;
}

std::vector<Row> Table::InsertAll(Store& store, Keys keys) {
  std::vector<Row> rows(keys.size);
  std::vector<size_t> places(keys.size);
  std::iota(places.begin(), places.end(), 0);
  store.Insert(keys, places, rows.data());
  return rows;
}

Table::Begun Table::BeginStep(Keys keys, const Workers& workers) {
  Begun step;
  step.first_new = contents_.rows.size();
  // Locking for this step has raised the version by one.
  std::optional<std::vector<Row>> found = last_search_.Take(version_ - 1, keys);
  step.rows = found ? std::move(*found) : contents_.rows.Find(keys, workers);
  std::vector<size_t> missing = PlacesWithNoRow(step.rows);
  if (admit_after_ > 1) missing = Admit(keys, missing, step, workers);
  std::vector<std::string> ids;
  if (contents_.rows.has_ids()) {
    std::vector<Key> new_keys;
    for (size_t place : missing) new_keys.push_back(keys[place]);
    ids = offers_.Find(new_keys, name_);
  }
  contents_.rows.Insert(keys, missing, step.rows.data(), workers);
  for (size_t i = 0; i < ids.size(); ++i) {
    contents_.rows.SetId(step.rows[missing[i]], std::move(ids[i]));
  }
  contents_.rows.Preserve(step.rows);
  return step;
}

std::vector<size_t> Table::Admit(Keys keys, const std::vector<size_t>& places, Begun& step,
                                 const Workers& workers) {
  Store& counters = contents_.counters;
  std::vector<Key> seen, unknown;
  for (size_t place : places) seen.push_back(keys[place]);
  const std::vector<Row> rows = counters.Find(seen, workers);
  std::vector<size_t> admitted_places;
  for (size_t i = 0; i < seen.size(); ++i) {
    const bool enough = rows[i] != kNoRow && counters.usage(rows[i]).count() + 1 >= admit_after_;
    (enough ? step.admitted : step.waiting).push_back(seen[i]);
    if (enough) admitted_places.push_back(places[i]);
    if (rows[i] == kNoRow) unknown.push_back(seen[i]);
  }
  counters.Preserve(rows);
  InsertAll(counters, unknown);  // They count from zero.
  return admitted_places;
}

void Table::EndStep(const Begun& step, const Workers& workers) {
  Store &rows = contents_.rows, &counters = contents_.counters;
  const uint64_t now = ++contents_.step;
  inserted_ += rows.size() - step.first_new;
  try {
    evicted_ += rows.EndStep(step.rows, step.first_new, admit_after_, now, workers);
    if (admit_after_ == 1) return;
    counters.Remove(step.admitted);
    counters.EndStep(counters.Find(step.waiting, workers), counters.size(), 1, now, workers);
  } catch (const std::bad_alloc&) {
    rows.ForgetQueues();
    counters.ForgetQueues();
    ForgetBaseline();  // The journal may lack some counters, so the next save is a full one.
  }
}

void Table::Upsert(Keys keys, const float* values, Shard shard, bool overwrite,
                   std::vector<std::string> ids) {
  const Owned owned(keys, shard);
  const auto lock = LockToWrite();
  RequireIds(ids.size(), keys.size);
  const Span<const float> all(values, keys.size * dim());  // So that all ranks refuse together.
  if (weights().type() == ValueType::kBfloat16) RequireInRange<Bfloat16>(name_, all);
  if (weights().type() == ValueType::kFloat16) RequireInRange<Float16>(name_, all);
  Store& store = contents_.rows;
  const size_t before = store.size();
  const std::vector<Row> rows = InsertAll(store, owned.keys);
  store.Preserve(rows);
  for (size_t c = 1; c < store.columns().size(); ++c) {
    for (size_t row = before; row < store.size(); ++row) FillState(row, c);
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    if (!overwrite && rows[i] < before) continue;
    weights().With([&](auto stored) { stored.Set(rows[i], values + owned.places[i] * dim()); });
    if (store.has_ids()) store.SetId(rows[i], std::move(ids[owned.places[i]]));
    const uint64_t count = store.has_usage() ? store.usage(rows[i]).count() : 0;
    store.Touch(rows[i], Usage::Of(count, contents_.step));
  }
  if (contents_.counters.size()) contents_.counters.Remove(owned.keys);
}

void Table::Remove(Keys keys) {
  const auto lock = LockToWrite();
  contents_.rows.Remove(keys);
  if (contents_.counters.size()) contents_.counters.Remove(keys);
}

void Table::Restrict(size_t rows, const Workers& workers) {
  const auto lock = LockToWrite();
  Require(contents_.rows.has_usage(), "Table '", name_, "' has no order of eviction.");
  evicted_ += contents_.rows.Restrict(rows, workers);
}

void Table::Clear() {
  const auto lock = LockToWrite();
  contents_.rows.Clear();
  contents_.counters.Clear();
  ForgetBaseline();
}

void Table::ResetState(const std::vector<StateSpec>& state) {
  const auto lock = LockToWrite();
  Store& rows = contents_.rows;
  std::vector<StateSpec> specs = state;
  std::vector<ValueColumn> columns;
  std::vector<size_t> sources = {0};  // The old column that each takes over, or zero.
  columns.emplace_back(dim(), weights().type());
  // A squared gradient is often too small for float16.
  const ValueType type =
      weights().type() == ValueType::kBfloat16 ? ValueType::kBfloat16 : ValueType::kFloat32;
  for (const StateSpec& spec : state) {
    Require(spec.width >= 1 && spec.width <= dim(), "Table '", name_,
            "' cannot have optimizer state of width ", spec.width, ".");
    size_t source = 0;
    for (size_t c : ColumnsOf(spec.trainer)) {
      const bool is_free = std::find(sources.begin(), sources.end(), c) == sources.end();
      if (!source && is_free && rows.columns()[c].width() == spec.width) source = c;
    }
    sources.push_back(source);
    columns.emplace_back(spec.width, type).Reserve(source ? 0 : rows.size());
  }
  rows.PreserveAll();
  for (size_t c = 0; c < columns.size(); ++c) {
    if (c == 0 || sources[c]) columns[c] = std::move(rows.columns()[sources[c]]);
  }
  rows.columns() = std::move(columns);
  contents_.state = std::move(specs);
  for (size_t c = 1; c < rows.columns().size(); ++c) {
    for (size_t row = 0; !sources[c] && row < rows.size(); ++row) FillState(row, c);
  }
  ForgetBaseline();
}

}  // namespace de
