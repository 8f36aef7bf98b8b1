// From the rows of each table's distinct keys to each feature's output, and back for gradients.
#include "kernel.h"

namespace de {
namespace {

struct CombineOp {
  explicit CombineOp(Attributes attributes)
      : feature_tables(attributes.Get<std::vector<int>>("feature_tables")),
        combiners(attributes.Get<std::vector<std::string>>("combiners")),
        names(attributes.Get<std::vector<std::string>>("feature_names")) {}

  struct Feature {
    Rows rows;
    Positions positions;
    std::optional<Bags> bags;
    tf::TensorShape output_shape;
  };

  std::vector<Feature> Features(const Call& call) const {
    const size_t count = call.Count("positions");
    Require(feature_tables.size() == count && combiners.size() == count && names.size() == count,
            "Each feature needs one table, one combiner and one name.");
    std::vector<Feature> features;
    for (size_t f = 0; f < count; ++f) {
      try {
        features.push_back(ReadFeature(call, f));
      } catch (const std::invalid_argument& error) {
        Require(false, "Feature '", names[f], "': ", error.what());
      }
    }
    return features;
  }

  Feature ReadFeature(const Call& call, size_t f) const {
    const tf::Tensor& positions = call.Input("positions", f);
    Feature feature{call.Matrix("rows", feature_tables[f]), Values<Position>(positions),
                    std::nullopt, positions.shape()};
    CheckPositions(feature.positions, feature.rows.count);
    if (combiners[f] != "none") {
      feature.bags.emplace(feature.positions, call.Vector<int64_t>("splits", f),
                           call.Vector<float>("weights", f),
                           combiners[f] == "sum"    ? Combiner::kSum
                           : combiners[f] == "mean" ? Combiner::kMean
                                                    : Combiner::kSqrtN);
      feature.output_shape = {static_cast<int64_t>(feature.bags->count())};
    }
    Check(feature.output_shape.AddDimWithStatus(feature.rows.dim));
    return feature;
  }

  std::vector<int> feature_tables;
  std::vector<std::string> combiners, names;
};

#define DE_COMBINE_OP(Op)                                        \
  DE_OP(Op)                                                      \
      .Attr("feature_tables: list(int)")                         \
      .Attr("combiners: list({'none', 'sum', 'mean', 'sqrtn'})") \
      .Attr("feature_names: list(string)")                       \
      .Attr("table_count: int >= 1")                             \
      .Attr("feature_count: int >= 1")                           \
      .Input("rows: table_count * float")                        \
      .Input("positions: feature_count * int32")                 \
      .Input("splits: feature_count * int64")                    \
      .Input("weights: feature_count * float")

struct Combine : CombineOp {
  using CombineOp::CombineOp;

  void Run(Call& call) const {
    const std::vector<Feature> features = Features(call);
    std::vector<float*> outputs;
    for (size_t f = 0; f < features.size(); ++f) {
      outputs.push_back(call.StepOutput<float>("outputs", f, features[f].output_shape));
    }
    const Workers workers = call.workers();
    workers.ForEach(features.size(), [&](size_t f) {
      const Feature& feature = features[f];
      feature.bags ? Pool(feature.rows, *feature.bags, outputs[f], workers)
                   : Gather(feature.rows, feature.positions, outputs[f], workers);
    });
  }
};
DE_COMBINE_OP(Combine).Output("outputs: feature_count * float");

struct CombineGrad : CombineOp {
  using CombineOp::CombineOp;

  void Run(Call& call) const {
    const std::vector<Feature> features = Features(call);
    const Workers workers = call.workers();
    std::vector<std::vector<Addends>> addends(call.Count("rows"));
    for (size_t f = 0; f < features.size(); ++f) {
      const Feature& feature = features[f];
      const tf::Tensor& given = call.Input("gradients", f);
      Require(given.shape() == feature.output_shape, "The gradient of feature '", names[f],
              "' does not have the shape of its output.");
      const float* gradients = Values<float>(given).data;
      addends[feature_tables[f]].push_back(feature.bags ? PoolAddends(*feature.bags, gradients)
                                                        : Addends{feature.positions, gradients});
      const size_t weights = feature.bags ? feature.bags->weights.size : 0;
      float* out = call.Output<float>("weight_gradients", f, {weights});
      if (weights) PoolWeightGradients(feature.rows, *feature.bags, gradients, out, workers);
    }
    std::vector<Rows> rows;
    std::vector<float*> sums;
    for (size_t t = 0; t < addends.size(); ++t) {
      rows.push_back(call.Matrix("rows", t));
      sums.push_back(call.OutputOver("row_gradients", "rows", t));
    }
    workers.ForEach(addends.size(), [&](size_t t) {
      SumRows(addends[t], rows[t].count, rows[t].dim, sums[t], workers);
    });
  }
};
DE_COMBINE_OP(CombineGrad)
    .Input("gradients: feature_count * float")
    .Output("row_gradients: table_count * float")
    .Output("weight_gradients: feature_count * float");

}  // namespace
}  // namespace de
