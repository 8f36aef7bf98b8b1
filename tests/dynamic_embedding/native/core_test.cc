// Checks the core against plain maps and loops. test_core.py builds it under the sanitizers.
#include <atomic>
#include <cstdio>
#include <map>
#include <set>
#include <thread>
#include <unordered_map>

#include "core/exchange.h"
#include "core/recycler.h"
#include "core/update.h"

namespace de {
namespace {

#define EXPECT(condition) Require(condition, "line ", __LINE__, ": ", #condition)

// Starts a thread for each helper, and joins them all at the end.
class Threads {
 public:
  ~Threads() {
    for (std::thread& thread : threads_) thread.join();
  }
  Workers workers() {
    return Workers(4, [this](std::function<void()> task) {
      std::lock_guard lock(mutex_);
      threads_.emplace_back(std::move(task));
    });
  }

 private:
  std::mutex mutex_;
  std::vector<std::thread> threads_;
};

constexpr size_t kDim = 3;
constexpr float kStart = 2, kDefault = -1;

std::unique_ptr<Table> MakeTable(Limits limits = {}) {
  auto table = std::make_unique<Table>(
      "t", Initializer{Distribution::kConstant, std::vector<float>(kDim, kStart)},
      std::vector<float>(kDim, kDefault), limits);
  table->ResetState({{kDim, 0, 1}});
  return table;
}

// SGD with momentum one and rate one, so that state that outlives its row shows in the weights.
void Step(Table& table, const std::vector<Key>& keys, float gradient, const Workers& workers) {
  const std::vector<float> settings = {1, 0}, gradients(keys.size() * kDim, gradient);
  Update update{"sgd", settings, 1};
  update.trainer = 1;
  Table::Apply({{&table, keys, gradients.data(), update}}, workers);
}

std::vector<float> ReadAll(const Table& table, const std::vector<Key>& keys,
                           const Workers& workers) {
  std::vector<float> rows(keys.size() * kDim);
  table.Read(keys, Table::Missing::kDefaultRow, rows.data(), workers);
  return rows;
}

void RandomOperationsMatchAMap(size_t key_range, size_t batch, int rounds) {
  struct Entry {
    float weight = kStart, momentum = 0;
  };
  std::unordered_map<Key, Entry> reference;
  std::mt19937_64 random(key_range);
  const auto table = MakeTable();
  for (int round = 0; round < rounds; ++round) {
    Threads threads;
    std::vector<Key> keys(random() % batch);
    // Wraps around, so the smallest and the largest key occur, and zero.
    for (Key& key : keys) key = (random() % key_range - 4) + (random() % 2 << 63);
    const float value = random() % 7;
    const int choice = random() % 200;
    if (choice < 100) {
      std::sort(keys.begin(), keys.end());
      keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
      Step(*table, keys, value, threads.workers());
      for (Key key : keys) reference[key].weight += reference[key].momentum -= value;
    } else if (choice < 150) {
      table->Upsert(keys, std::vector<float>(keys.size() * kDim, value).data(), {});
      for (Key key : keys) reference[key].weight = value;
    } else if (choice < 199 || rounds < 100) {
      table->Remove(keys);
      for (Key key : keys) reference.erase(key);
    } else {
      table->Clear();
      reference.clear();
    }
    EXPECT(table->status().rows == reference.size());
    if (round + 1 == rounds || key_range < 1000) {
      for (const auto& [key, entry] : reference) keys.push_back(key);
    }
    const std::vector<float> rows = ReadAll(*table, keys, threads.workers());
    for (size_t i = 0; i < rows.size(); ++i) {
      const auto found = reference.find(keys[i / kDim]);
      EXPECT(rows[i] == (found == reference.end() ? kDefault : found->second.weight));
    }
  }
}

// Brings `copy` up to date from the journal of `table`, as a delta does.
void CatchUp(Table& table, Table& copy, Limits limits) {
  const Table::Status status = table.status();
  Table changes("t", {Distribution::kConstant, std::vector<float>(kDim)}, std::vector<float>(kDim),
                limits, status.step);
  changes.ResetState({{kDim, 0, 1}});
  std::vector<int64_t> keys(status.changed), usage(2 * keys.size());
  std::vector<float> weights(keys.size() * kDim), state(weights.size());
  const auto out = [](auto& items) { return Span(items.data(), items.size()); };
  Table::Chunk<int64_t, float> chunk{out(keys), {out(weights), out(state)}, out(usage)};
  table.Scan(Table::kRows, status.version, true, 0, chunk);
  changes.Load(Table::kRows, {keys, {weights, state}, usage}, {});
  const std::vector<Key> removed = table.Removed(Table::kRows);
  Table::Absorb({{&copy, &changes, {removed, {}}}});
  table.Mark(status.version, 1);
}

void EvictionMatchesASortAndTheJournalMissesNothing(Retention::Order order, size_t batch,
                                                    ValueType type) {
  struct Entry {
    float weight = kStart, momentum = 0;
    uint64_t count = 0, step = 0;
  };
  const Limits limits{2, kNoRow, {order, 2 * batch, 12}, false, type};
  const auto table = MakeTable(limits), copy = MakeTable(limits);
  table->Mark(table->status().version, 1);
  std::map<Key, Entry> rows;
  std::set<Key> waiting;
  std::mt19937_64 random(batch);
  for (uint64_t now = 1; now <= 40; ++now) {
    Threads threads;
    std::set<Key> distinct;
    for (size_t i = random() % (2 * batch); i > 0; --i) distinct.insert(random() % (6 * batch));
    Step(*table, {distinct.begin(), distinct.end()}, 1, threads.workers());
    for (Key key : distinct) {
      if (!rows.count(key) && waiting.insert(key).second) continue;
      Entry& row = rows[key];
      row.count += 1 + waiting.erase(key);
      row.weight += row.momentum -= 1;
      row.step = now;
    }
    std::set<std::tuple<bool, bool, uint64_t, uint64_t, Key>> leaving;
    for (const auto& [key, row] : rows) {
      const uint64_t count = order == Retention::Order::kLeastFrequent ? row.count : 0;
      leaving.insert({now - row.step < 12, row.step == now, count, row.step, key});
    }
    for (const auto& [young, used, count, step, key] : leaving) {
      if (!young || rows.size() > 2 * batch) rows.erase(key);
    }
    EXPECT(table->status().rows == rows.size());
    EXPECT(table->status(Table::kCounters).rows == waiting.size());
    std::vector<Key> keys;
    std::vector<float> expected;
    for (const auto& [key, row] : rows) {
      keys.push_back(key);
      expected.insert(expected.end(), kDim, row.weight);
    }
    EXPECT(ReadAll(*table, keys, {}) == expected);
    if (now % 3 == 0) {
      CatchUp(*table, *copy, limits);
      EXPECT(copy->status().rows == rows.size() && ReadAll(*copy, keys, {}) == expected);
    }
  }
  EXPECT(table->status().evicted > batch);
}

void ReadersSeeWholeSteps() {
  std::vector<Key> keys(10000);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = i;
  const auto table = MakeTable(), other = MakeTable();
  std::atomic<bool> done{false};
  std::atomic<int> torn{0};
  std::vector<std::thread> readers;
  for (int i = 0; i < 3; ++i) {
    readers.emplace_back([&] {
      while (!done) {
        Threads threads;
        const std::vector<float> rows = ReadAll(*table, keys, threads.workers());
        torn += std::count(rows.begin(), rows.end(), rows[0]) != std::ptrdiff_t(rows.size());
      }
    });
  }
  for (int round = 0; round < 30; ++round) {
    Threads threads;
    Step(*table, keys, 1, threads.workers());
    if (round % 4 == 0) table->Swap(*other);
    if (round % 7 == 0) table->Remove(keys);
  }
  done = true;
  for (std::thread& reader : readers) reader.join();
  EXPECT(torn == 0);
}

// Each row as text, by key. It is read from a snapshot if there is one.
std::map<Key, std::string> Describe(const Table& table, Table::Part part, Table::Status status,
                                    bool changed_only, bool of_snapshot) {
  std::map<Key, std::string> rows;
  const size_t total = changed_only ? status.changed : status.rows;
  for (size_t start = 0, done = 0; done < total;) {
    std::vector<int64_t> keys(std::min<size_t>(total - done, 50)), usage(2 * keys.size());
    std::vector<float> weights(keys.size() * kDim), state(weights.size());
    const auto out = [](auto& items) { return Span(items.data(), items.size()); };
    Table::Chunk<int64_t, float> chunk{out(keys), {out(weights), out(state)}, out(usage)};
    if (part == Table::kCounters) chunk.columns.clear();
    if (of_snapshot) table.ScanSnapshot(part, chunk);
    if (!of_snapshot) start = table.Scan(part, status.version, changed_only, start, chunk).next;
    for (size_t i = 0; i < keys.size(); ++i, ++done) {
      EXPECT(part == Table::kCounters || chunk.ids.at(i) == "id " + std::to_string(keys[i]));
      std::ostringstream text;
      text << weights[i * kDim] << ' ' << state[i * kDim] << ' ' << usage[2 * i] << ' '
           << usage[2 * i + 1];
      rows[keys[i]] += text.str();
    }
    std::this_thread::yield();
  }
  return rows;
}

void ASnapshotHoldsItsMomentWhileTheTableChanges(ValueType type) {
  const Limits limits{2, 900, {Retention::Order::kLeastFrequent, 1500, 9}, true, type};
  const auto table = MakeTable(limits);
  std::mt19937_64 random(3);
  const auto change = [&](int choice) {
    std::set<Key> distinct;
    while (distinct.size() < 400) distinct.insert(random() % 3000);
    const std::vector<Key> keys(distinct.begin(), distinct.end());
    std::vector<std::string> ids;
    for (Key key : keys) ids.push_back("id " + std::to_string(key));
    const std::vector<float> values(keys.size() * kDim, choice);
    if (choice == 0) return table->Upsert(keys, values.data(), {}, true, ids);
    if (choice == 1) return table->Remove(keys);
    if (choice == 2) return table->Clear();
    if (choice == 3) return table->Swap(*MakeTable(limits));
    if (choice == 4) {
      table->ResetState({});
      return table->ResetState({{kDim, 5, 1}});
    }
    if (choice == 5) return void(table->SetColumn(1, keys, values));
    if (choice == 6) {
      const auto source = MakeTable(limits);
      source->Upsert(keys, values.data(), {}, true, ids);
      const std::vector<Key> removed = {keys[0] + 1, keys[9] + 1};
      return Table::Absorb({{table.get(), source.get(), {removed, removed}}});
    }
    const std::vector<std::string_view> views(ids.begin(), ids.end());
    table->ShowIds(UnpackIds(PackIds({{0, keys, views}}, 1, {})[0], 1)[0]);
    Threads threads;
    Step(*table, keys, 1, threads.workers());
  };
  for (int round = 0; round < 42; ++round) {
    change(0);
    table->Mark(table->status().version, 1);
    for (int step = 0; step < 3; ++step) change(7);
    const bool changed_only = round % 2, is_racing = round % 3;
    const Table::Status status[] = {table->status(), table->status(Table::kCounters)};
    const auto describe = [&](bool of_snapshot) {
      return std::pair(Describe(*table, Table::kRows, status[0], changed_only, of_snapshot),
                       Describe(*table, Table::kCounters, status[1], changed_only, of_snapshot));
    };
    const auto expected = describe(false);
    EXPECT(expected.first.size() > 50 && expected.second.size() > 50);
    table->BeginSnapshot(status[0].version, changed_only, 2);
    EXPECT(table->status().baseline == 2 && table->status().changed == 0);
    std::thread trainer([&] {
      for (int choice : {7, 1, round % 7, 7, 7}) change(choice);
    });
    if (!is_racing) trainer.join();
    const auto saved = describe(true);
    if (is_racing) trainer.join();
    EXPECT(saved == expected);
    table->EndSnapshot();
    table->Swap(*MakeTable(limits));
  }
}

void SumsMatchALoop() {
  std::mt19937_64 random(1);
  for (size_t dim : {1, 16, 19, 32}) {
    const size_t count = 1000;
    std::vector<Position> positions(40000);
    std::vector<float> values(positions.size() * dim), expected(count * dim);
    std::vector<float> sums(count * dim, 7);  // The last 100 rows get no addend.
    for (Position& position : positions) position = random() % (count - 99) - 1;
    for (float& value : values) value = random() % 1000 / 7.f;
    for (size_t i = 0; i < values.size(); ++i) {
      if (positions[i / dim] != kNowhere) expected[positions[i / dim] * dim + i % dim] += values[i];
    }
    Threads threads;
    SumRows({{positions, values.data()}}, count, dim, sums.data(), threads.workers());
    EXPECT(sums == expected);
  }
}

void RecycledBuffersAreNeverSharedAndStayWithinTheLimit() {
  constexpr size_t kLimit = 8 << 20;
  Recycler recycler(kLimit);
  char* const first = recycler.Take(3'000'000);
  recycler.Give(first);
  EXPECT(recycler.Take(3'010'000) == first && recycler.idle_bytes() == 0);
  recycler.Give(first);
  const size_t idle = recycler.idle_bytes();
  recycler.Give(recycler.Take(kLimit + 1));
  EXPECT(idle >= 3'010'000 && recycler.idle_bytes() == idle);

  Threads threads;
  threads.workers().ForEach(4, [&](size_t thread) {
    std::mt19937_64 random(thread);
    std::vector<Span<char>> held(3);
    for (int round = 0; round < 103; ++round) {
      Span<char>& buffer = held[round % 3];
      const char mark = 3 * thread + round % 3;
      if (buffer.data) {
        EXPECT(buffer[0] == mark && buffer[buffer.size - 1] == mark);
        recycler.Give(buffer.data);
        EXPECT(recycler.idle_bytes() <= kLimit);
      }
      if (round >= 100) continue;
      buffer.size = (Recycler::kLeastBytes << random() % 6) + random() % 100'000;
      buffer.data = recycler.Take(buffer.size);
      buffer[0] = buffer[buffer.size - 1] = mark;
    }
  });
}

// Whatever arrives is refused, or read within its bounds.
void DamagedMessagesAreRefused() {
  std::mt19937_64 random(2);
  const WireFormat format{7, {kDim, 2}, true, true};
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    std::vector<Word> words;
    std::vector<int32_t> sizes(2);
    const auto allocate = [&](size_t count) { return words.resize(count), words.data(); };
    Messages::Compose(format, {0, 2}, {0, 0, 5, 3}, {{}, {}}, allocate, sizes.data());
    std::swap(sizes[0], sizes[1]);
    const Word junk = random() % 2 ? random() : random() % 40 - 20;
    random() % 4 ? void(words[random() % 8] = junk) : void(sizes[random() % 2] = junk);
    try {
      const Messages messages = Messages::Parse(format, {1, 2}, words, sizes);
      const Merge merge(0, {}, {nullptr, 0, kDim}, messages, {1, 2});
      std::vector<float> sums(merge.keys().size() * kDim);
      merge.Sum(sums.data(), {});
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  EXPECT(refused > 1000 && refused < 3000);
}

}  // namespace
}  // namespace de

int main() {
  de::RandomOperationsMatchAMap(40, 30, 4000);
  de::RandomOperationsMatchAMap(600000, 60000, 45);  // Index segments split; columns add blocks.
  for (auto order : {de::Retention::Order::kLeastRecent, de::Retention::Order::kLeastFrequent}) {
    for (size_t batch : {10, 5000})
      de::EvictionMatchesASortAndTheJournalMissesNothing(order, batch, de::ValueType::kFloat32);
    // Its weights are whole numbers that float16 can hold.
    de::EvictionMatchesASortAndTheJournalMissesNothing(order, 300, de::ValueType::kFloat16);
  }
  de::ReadersSeeWholeSteps();
  de::ASnapshotHoldsItsMomentWhileTheTableChanges(de::ValueType::kFloat32);
  de::ASnapshotHoldsItsMomentWhileTheTableChanges(de::ValueType::kBfloat16);
  de::SumsMatchALoop();
  de::RecycledBuffersAreNeverSharedAndStayWithinTheLimit();
  de::DamagedMessagesAreRefused();
  std::puts("All checks held.");
}
