#include "rows.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu.h"

namespace de {
namespace {

// An id's weight; padding has none.
float Weight(const Bags& bags, size_t i) {
  return bags.positions[i] == kNowhere ? 0 : bags.weights.size ? bags.weights[i] : 1;
}

// What the weighted sum of a bag is multiplied by.
float Normalizer(const Bags& bags, size_t bag) {
  if (bags.combiner == Combiner::kSum) return 1;
  float total = 0;
  for (int64_t i = bags.splits[bag]; i < bags.splits[bag + 1]; ++i) {
    const float weight = Weight(bags, i);
    total += bags.combiner == Combiner::kMean ? weight : weight * weight;
  }
  if (total == 0) return 0;
  return 1 / (bags.combiner == Combiner::kMean ? total : std::sqrt(total));
}

void ForBags(const Bags& bags, size_t dim, const Workers& workers,
             const std::function<void(size_t, size_t)>& task) {
  const size_t typical_size = 1 + bags.positions.size / std::max<size_t>(bags.count(), 1);
  workers.ForRows(bags.count(), dim * typical_size, task);
}

// Threads share the sums in stripes of rows. Frequent keys come first in a batch, so whole ranges
// would share the work unevenly.
constexpr size_t kStripe = 64;

// `before` may be `sum` itself, which would keep the compiler from vectorising a plain loop.
inline void SetSum(float* sum, const float* before, const float* addend, float scale, size_t dim) {
  constexpr size_t kLanes = 8;
  size_t j = 0;
  for (; j + kLanes <= dim; j += kLanes) {
    float __attribute__((vector_size(kLanes * sizeof(float)))) total, more;
    std::memcpy(&total, before + j, sizeof total);
    std::memcpy(&more, addend + j, sizeof more);
    total += scale * more;
    std::memcpy(sum + j, &total, sizeof total);
  }
  for (; j < dim; ++j) sum[j] = before[j] + scale * addend[j];
}

void AddStripes(const Addends& addends, size_t part, size_t parts, size_t dim, float* sums,
                const float* zeros, uint8_t* begun) {
  const Positions positions = addends.positions;
  const auto source = [&](size_t i) { return addends.sources.empty() ? i : addends.sources[i]; };
  Vectorized(dim, [&](auto dim) {
    constexpr size_t kBatch = 1024;
    uint32_t mine[kBatch];
    for (size_t start = 0; start < positions.size; start += kBatch) {
      size_t count = 0;
      for (size_t i = start; i < std::min(start + kBatch, positions.size); ++i) {
        mine[count] = i;
        count += (positions[i] != kNowhere) & (((positions[i] / kStripe) & (parts - 1)) == part);
      }
      for (size_t m = 0; m < count; ++m) {
        const size_t i = mine[m], ahead = mine[std::min(m + kLookahead, count - 1)];
        PrefetchRow(sums + positions[ahead] * dim, dim);
        PrefetchRow(addends.values + source(ahead) * dim, dim);
        const float scale = addends.scale * (addends.scales.empty() ? 1 : addends.scales[i]);
        float* const sum = sums + positions[i] * dim;
        const float* const choices[] = {zeros, sum};  // A branch here would be unpredictable.
        SetSum(sum, choices[std::exchange(begun[positions[i]], 1)],
               addends.values + source(i) * dim, scale, dim);
      }
    }
  });
}

}  // namespace

void CheckPositions(Positions positions, size_t rows) {
  Position low = kNowhere, high = kNowhere;
  Vectorized([&] {
    Position least = kNowhere, most = kNowhere;
    for (Position p : positions) least = std::min(least, p), most = std::max(most, p);
    low = least, high = most;
  });
  Require(low == kNowhere && high < static_cast<int64_t>(rows), "A position lies outside the ",
          rows, " rows that were looked up.");
  Require(positions.size <= std::numeric_limits<Position>::max(), "A feature has too many ids.");
}

void Gather(Rows rows, Positions positions, float* out, const Workers& workers) {
  workers.ForRows(positions.size, rows.dim, [&](size_t start, size_t count) {
    Vectorized(rows.dim, [&](auto dim) {
      for (size_t i = start; i < start + count; ++i) {
        const Position ahead = positions[std::min(i + kLookahead, positions.size - 1)];
        if (ahead != kNowhere) PrefetchRow(rows.data + ahead * dim, dim);
        if (positions[i] == kNowhere) {
          std::fill_n(out + i * dim, size_t{dim}, 0.f);
        } else {
          CopyRow(out + i * dim, rows.data + positions[i] * dim, dim);
        }
      }
    });
  });
}

void SumRows(const std::vector<Addends>& addends, size_t count, size_t dim, float* sums,
             const Workers& workers) {
  size_t work = 0, parts = 1;
  for (const Addends& some : addends) work += some.positions.size * dim;
  // Every part scans all positions, so many parts would cost more than they save.
  while (2 * parts <= std::min<size_t>({workers.threads(), work >> 17, 16})) parts *= 2;
  // A row's first addend goes onto a row of zeros, which spares a pass that would clear all sums.
  const std::vector<float> zeros(dim);
  workers.ForEach(parts, [&](size_t part) {
    std::vector<uint8_t> begun(count);
    for (const Addends& some : addends) {
      AddStripes(some, part, parts, dim, sums, zeros.data(), begun.data());
    }
    for (size_t first = part * kStripe; first < count; first += parts * kStripe) {
      for (size_t row = first; row < std::min(first + kStripe, count); ++row) {
        if (!begun[row]) std::fill_n(sums + row * dim, dim, 0.f);
      }
    }
  });
}

Bags::Bags(Positions positions, Span<const int64_t> splits, Span<const float> weights,
           Combiner combiner)
    : positions(positions), splits(splits), weights(weights), combiner(combiner) {
  Require(splits.size >= 1 && splits[0] == 0 && std::is_sorted(splits.begin(), splits.end()) &&
              splits[splits.size - 1] == static_cast<int64_t>(positions.size),
          "The bags' row splits must rise from 0 to the number of ids, ", positions.size, ".");
  Require(weights.size == 0 || weights.size == positions.size, "There are ", weights.size,
          " weights for ", positions.size, " ids.");
}

void Pool(Rows rows, const Bags& bags, float* out, const Workers& workers) {
  const Positions positions = bags.positions;
  ForBags(bags, rows.dim, workers, [&](size_t start, size_t count) {
    Vectorized(rows.dim, [&](auto dim) {
      for (size_t bag = start; bag < start + count; ++bag) {
        float* sum = out + bag * dim;
        std::fill_n(sum, size_t{dim}, 0.f);
        for (int64_t i = bags.splits[bag]; i < bags.splits[bag + 1]; ++i) {
          const Position ahead = positions[std::min<size_t>(i + kLookahead, positions.size - 1)];
          if (ahead != kNowhere) PrefetchRow(rows.data + ahead * dim, dim);
          if (positions[i] != kNowhere) AddRow(sum, rows[positions[i]], Weight(bags, i), dim);
        }
        const float normalizer = Normalizer(bags, bag);
        for (size_t j = 0; j < dim; ++j) sum[j] *= normalizer;
      }
    });
  });
}

Addends PoolAddends(const Bags& bags, const float* gradients) {
  Addends addends{bags.positions, gradients};
  addends.scales.resize(bags.positions.size);
  addends.sources.resize(bags.positions.size);
  for (size_t bag = 0; bag < bags.count(); ++bag) {
    const float normalizer = Normalizer(bags, bag);
    for (int64_t i = bags.splits[bag]; i < bags.splits[bag + 1]; ++i) {
      addends.scales[i] = normalizer * Weight(bags, i);
      addends.sources[i] = bag;
    }
  }
  return addends;
}

void PoolWeightGradients(Rows rows, const Bags& bags, const float* gradients, float* out,
                         const Workers& workers) {
  ForBags(bags, rows.dim, workers, [&](size_t start, size_t count) {
    for (size_t bag = start; bag < start + count; ++bag) {
      const float* gradient = gradients + bag * rows.dim;
      const float normalizer = Normalizer(bags, bag);
      float along_output = 0;  // The gradient's dot product with the pooled row.
      for (int64_t i = bags.splits[bag]; i < bags.splits[bag + 1]; ++i) {
        out[i] = 0;
        if (bags.positions[i] == kNowhere) continue;
        for (size_t j = 0; j < rows.dim; ++j) out[i] += gradient[j] * rows[bags.positions[i]][j];
        along_output += normalizer * Weight(bags, i) * out[i];
      }
      for (int64_t i = bags.splits[bag]; i < bags.splits[bag + 1]; ++i) {
        if (bags.positions[i] == kNowhere) continue;
        // A weight also moves the bag's normalizer.
        if (bags.combiner == Combiner::kMean) out[i] -= along_output;
        if (bags.combiner == Combiner::kSqrtN)
          out[i] -= along_output * normalizer * Weight(bags, i);
        out[i] *= normalizer;
      }
    }
  });
}

}  // namespace de
