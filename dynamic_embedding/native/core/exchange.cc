#include "exchange.h"

#include <algorithm>
#include <numeric>

namespace de {

std::vector<int32_t> CountByOwner(Keys keys, Shard shard) {
  Require(keys.size <= std::numeric_limits<int32_t>::max(), "A batch has too many keys.");
  std::vector<int32_t> counts(shard.count);
  for (Key key : keys) ++counts[shard.Owner(key)];
  return counts;
}

Routed Route(const std::vector<Feature>& features, bool unique, Shard shard) {
  size_t total = 0;
  for (const Feature& feature : features) total += feature.ids.size;
  Numbering numbering(total);
  std::vector<Key>& keys = numbering.keys();
  for (const Feature& feature : features) {
    const auto is_padding = [padding = feature.padding](Key id) { return padding == id; };
    if (unique) {
      numbering.Add(feature.ids, feature.positions, is_padding);
      continue;
    }
    for (size_t i = 0; i < feature.ids.size; ++i) {
      feature.positions[i] = is_padding(feature.ids[i]) ? kNowhere : keys.size();
      if (feature.positions[i] != kNowhere) keys.push_back(feature.ids[i]);
    }
  }
  if (shard.count == 1) {
    const int32_t count = keys.size();
    return {std::move(keys), {count}};
  }

  Routed routed{std::vector<Key>(keys.size()), CountByOwner(keys, shard)};
  std::vector<Position> next(shard.count);
  std::exclusive_scan(routed.counts.begin(), routed.counts.end(), next.begin(), 0);
  std::vector<Position> moved(keys.size() + 1, kNowhere);  // Shifted by one to cover kNowhere.
  for (size_t i = 0; i < keys.size(); ++i) {
    routed.keys[moved[i + 1] = next[shard.Owner(keys[i])]++] = keys[i];
  }
  for (const Feature& feature : features) {
    for (Position& p : Span<Position>(feature.positions, feature.ids.size)) p = moved[p + 1];
  }
  return routed;
}

void Serve(const Table& table, size_t t, const Messages& requests, const Messages& replies,
           Table::Missing missing, bool unique, Shard shard, const Workers& workers) {
  const size_t dim = table.dim();
  std::vector<float> scratch;
  // Calls `write(rank, rows)` to fill each reply, in place where the wire carries float32.
  const auto reply = [&](const auto& write) {
    for (int rank = 0; rank < shard.count; ++rank) {
      const Section& section = replies.section(rank, t);
      if (section.count == 0) continue;
      if (section.floats()) {
        write(rank, section.floats());
        continue;
      }
      scratch.resize(section.count * dim);
      write(rank, scratch.data());
      section.PutRows(0, section.count, scratch.data());
    }
  };
  const auto asked = [&](int rank) {
    return Keys(requests.section(rank, t).keys, requests.section(rank, t).count);
  };
  if (!unique) {
    return reply([&](int rank, float* rows) { table.Read(asked(rank), missing, rows, workers); });
  }

  size_t total = 0;
  for (int rank = 0; rank < shard.count; ++rank) total += asked(rank).size;
  Numbering numbering(total);
  std::vector<std::vector<Position>> positions(shard.count);
  for (int rank = 0; rank < shard.count; ++rank) {
    positions[rank].resize(asked(rank).size);
    numbering.Add(asked(rank), positions[rank].data());
  }
  const size_t count = numbering.keys().size();
  const std::unique_ptr<float[]> distinct(new float[count * dim]);
  table.Read(numbering.keys(), missing, distinct.get(), workers);
  reply([&](int rank, float* rows) {
    Gather({distinct.get(), count, dim}, positions[rank], rows, workers);
  });
}

void Assemble(const Table& table, size_t t, Keys keys, const Messages& replies,
              Table::Missing missing, Shard shard, float* out, const Workers& workers) {
  size_t foreign = 0;
  for (int rank = 0; rank < shard.count; ++rank) foreign += replies.section(rank, t).count;
  Require(foreign <= keys.size, "Table '", table.name(), "' got more rows than it asked for.");
  size_t at = 0;
  for (int rank = 0; rank < shard.count; ++rank) {
    const Section& section = replies.section(rank, t);
    const size_t count = rank == shard.rank ? keys.size - foreign : section.count;
    float* rows = out + at * table.dim();
    rank == shard.rank ? table.Read(keys.Slice(at, count), missing, rows, workers)
                       : section.GetRows(rows);
    at += count;
  }
}

void Pack(size_t t, Keys keys, Rows gradients, const Messages& messages, Shard shard) {
  std::vector<size_t> filled(shard.count);
  // Keys usually come grouped by owner from the lookup, so whole runs are copied at once.
  for (size_t start = 0, end; start < keys.size; start = end) {
    const int owner = shard.Owner(keys[start]);
    for (end = start + 1; end < keys.size && shard.Owner(keys[end]) == owner;) ++end;
    if (owner == shard.rank) continue;
    const Section& section = messages.section(owner, t);
    std::copy(&keys[start], keys.data + end, section.keys + filled[owner]);
    section.PutRows(filled[owner], end - start, gradients[start]);
    filled[owner] += end - start;
  }
}

Merge::Merge(size_t t, Keys keys, Rows gradients, const Messages& messages, Shard shard)
    : dim_(gradients.dim) {
  size_t total = keys.size;
  for (int rank = 0; rank < shard.count; ++rank) total += messages.section(rank, t).count;
  Numbering numbering(total);
  positions_.resize(total);
  Position* next = positions_.data();
  for (int rank = 0; rank < shard.count; ++rank) {
    const Section& section = messages.section(rank, t);
    const float* values = section.floats();
    size_t count = section.count;
    if (rank == shard.rank) {
      numbering.Add(keys, next, [shard](Key key) { return !shard.Owns(key); });
      values = gradients.data;
      count = keys.size;
    } else {
      numbering.Add({section.keys, count}, next);
      if (!values) {
        section.GetRows(widened_.emplace_back(count * dim_).data());
        values = widened_.back().data();
      }
    }
    addends_.push_back({{next, count}, values, 1.f / shard.count});
    next += count;
  }
  keys_ = std::move(numbering.keys());
}

void Merge::Sum(float* out, const Workers& workers) const {
  SumRows(addends_, keys_.size(), dim_, out, workers);
}

}  // namespace de
