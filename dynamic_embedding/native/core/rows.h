// Moves between the rows of distinct keys and the ids of a batch: gathering, pooling, and the sums
// that are their gradients. Results do not depend on the number of threads.
#pragma once

#include "numbering.h"
#include "workers.h"

namespace de {

using Positions = Span<const Position>;

struct Rows {
  const float* data;
  size_t count;
  size_t dim;

  const float* operator[](size_t i) const { return data + i * dim; }
};

// Throws unless each position is kNowhere or below `rows`. The functions below rely on it.
void CheckPositions(Positions positions, size_t rows);

// out[i] = rows[positions[i]], or zeros for kNowhere.
void Gather(Rows rows, Positions positions, float* out, const Workers& workers);

// Stands for: sums[positions[i]] += scale * scales[i] * values[sources[i]].
struct Addends {
  Positions positions;
  const float* values;
  float scale = 1;
  std::vector<float> scales = {};     // Empty for all ones.
  std::vector<int32_t> sources = {};  // Empty for 0, 1, 2, ...
};

// Sets `sums`, `count` rows of `dim`, to the total of all addends, taken in order.
void SumRows(const std::vector<Addends>& addends, size_t count, size_t dim, float* sums,
             const Workers& workers);

enum class Combiner { kSum, kMean, kSqrtN };

// Bag b holds the ids from splits[b] up to splits[b + 1].
struct Bags {
  Bags(Positions positions, Span<const int64_t> splits, Span<const float> weights,
       Combiner combiner);
  size_t count() const { return splits.size - 1; }

  Positions positions;
  Span<const int64_t> splits;
  Span<const float> weights;  // Empty for all ones.
  Combiner combiner;
};

// Writes one row for each bag; an empty bag gives zeros.
void Pool(Rows rows, const Bags& bags, float* out, const Workers& workers);
// What the bags' gradients add to the gradients of their rows.
Addends PoolAddends(const Bags& bags, const float* gradients);
void PoolWeightGradients(Rows rows, const Bags& bags, const float* gradients, float* out,
                         const Workers& workers);

}  // namespace de
