// The ops of a training step. Each handles all tables of its call, so that their number costs
// neither ops nor collectives. All take the tables' handles, which makes TensorFlow run the lookups
// and updates of a table in program order. `turn` is never read: it orders an op in the same way
// among those of other tables.
#include <atomic>

#include "../core/exchange.h"
#include "../core/update.h"
#include "kernel.h"

namespace de {
namespace {

struct ExchangeOp {
  explicit ExchangeOp(Attributes attributes)
      : shard(attributes.GetShard()),
        signature(attributes.Get<int64_t>("signature")),
        bfloat16(attributes.Get<bool>("narrow_rows")) {
    shard.first = attributes.Get<int>("first_rank");
  }

  enum Content { kKeys = 1, kRows = 2 };

  WireFormat Format(const std::vector<Table*>& tables, int content) const {
    WireFormat format{
        signature ^ (content << 8), {}, bool(content & kKeys), bool(content & kRows), bfloat16};
    for (const Table* table : tables) format.dims.push_back(table->dim());
    return format;
  }

  Messages Receive(const Call& call, const WireFormat& format) const {
    return Messages::Parse(format, shard, call.Vector<Word>("received"),
                           call.Vector<int32_t>("received_sizes"));
  }

  Messages Send(const Call& call, const WireFormat& format, const std::vector<int32_t>& counts,
                const std::vector<Tag>& tags) const {
    return Messages::Compose(
        format, shard, counts, tags,
        [&](size_t words) { return call.StepOutput<Word>("sent", 0, {words}); },
        call.Output<int32_t>("sent_sizes", 0, {size_t(shard.count)}));
  }

  // Joins each table's counts by rank into the order that Send takes.
  template <class CountsOf>
  std::vector<int32_t> ByRank(size_t tables, const CountsOf& counts_of) const {
    std::vector<int32_t> counts(shard.count * tables);
    for (size_t t = 0; t < tables; ++t) {
      const std::vector<int32_t> by_rank = counts_of(t);
      for (int rank = 0; rank < shard.count; ++rank) counts[rank * tables + t] = by_rank[rank];
    }
    return counts;
  }

  Shard shard;
  Word signature;
  bool bfloat16;
};

#define DE_EXCHANGE_OP(Op)                     \
  DE_OP(Op)                                    \
      .Attr("rank: int")                       \
      .Attr("ranks: int")                      \
      .Attr("first_rank: int = 0")             \
      .Attr("signature: int")                  \
      .Attr("narrow_rows: bool")               \
      .Attr("table_count: int >= 0")           \
      .Attr("turn_count: int >= 0")            \
      .Input("tables: table_count * resource") \
      .Input("turn: turn_count * resource")

struct RouteIds : ExchangeOp {
  explicit RouteIds(Attributes attributes)
      : ExchangeOp(attributes),
        unique(attributes.Get<bool>("unique")),
        feature_tables(attributes.Get<std::vector<int>>("feature_tables")) {}

  void Run(Call& call) const {
    const std::vector<Table*> tables = call.GetTables();
    Require(feature_tables.size() == call.Count("ids"), "Each feature must name one table.");
    std::vector<std::vector<Feature>> features(tables.size());
    for (size_t f = 0; f < feature_tables.size(); ++f) {
      Require(size_t(feature_tables[f]) < tables.size(), "Feature ", f, " names no table.");
      const tf::Tensor& ids = call.Input("ids", f);
      const Keys padding = call.Vector<Key>("padding", f);
      Require(padding.size <= 1, "A feature has at most one padding id.");
      features[feature_tables[f]].push_back(
          {Values<Key>(ids), padding.size ? std::optional(padding[0]) : std::nullopt,
           call.Output<Position>("positions", f, ids.shape())});
    }
    std::vector<Routed> routed(tables.size());
    call.workers().ForEach(tables.size(),
                           [&](size_t t) { routed[t] = Route(features[t], unique, shard); });

    // The replies echo the ticket, so an answer to another thread's lookup cannot pass for ours.
    static std::atomic<Word> tickets{0};
    const Word ticket = ++tickets;
    call.SetScalar("ticket", ticket);
    const Messages requests =
        Send(call, Format(tables, kKeys),
             ByRank(tables.size(), [&](size_t t) { return routed[t].counts; }),
             std::vector<Tag>(shard.count, {ticket}));
    for (size_t t = 0; t < tables.size(); ++t) {
      call.SetVector("keys", t, routed[t].keys);
      const Key* next = routed[t].keys.data();
      for (int rank = 0; rank < shard.count; next += routed[t].counts[rank++]) {
        std::copy_n(next, requests.section(rank, t).count, requests.section(rank, t).keys);
      }
    }
  }
  bool unique;
  std::vector<int> feature_tables;
};
DE_EXCHANGE_OP(RouteIds)
    .Attr("unique: bool")
    .Attr("feature_tables: list(int)")
    .Attr("feature_count: int >= 1")
    .Input("ids: feature_count * int64")
    .Input("padding: feature_count * int64")
    .Output("keys: table_count * int64")
    .Output("positions: feature_count * int32")
    .Output("ticket: int64")
    .Output("sent: int64")
    .Output("sent_sizes: int32");

struct ServeRows : ExchangeOp {
  explicit ServeRows(Attributes attributes)
      : ExchangeOp(attributes),
        training(attributes.Get<std::vector<bool>>("training")),
        unique(attributes.Get<bool>("unique")) {}

  void Run(Call& call) const {
    const std::vector<Table*> tables = call.GetTables();
    const Messages requests = Receive(call, Format(tables, kKeys));
    const Messages replies = Send(call, Format(tables, kRows), requests.counts(), requests.tags());
    const Workers workers = call.workers();
    workers.ForEach(tables.size(), [&](size_t t) {
      Serve(*tables[t], t, requests, replies, MissingRow(training.at(t)), unique, shard, workers);
    });
  }
  std::vector<bool> training;  // By table.
  bool unique;
};
DE_EXCHANGE_OP(ServeRows)
    .Attr("training: list(bool)")
    .Attr("unique: bool")
    .Input("received: int64")
    .Input("received_sizes: int32")
    .Output("sent: int64")
    .Output("sent_sizes: int32");

struct AssembleRows : ExchangeOp {
  explicit AssembleRows(Attributes attributes)
      : ExchangeOp(attributes), training(attributes.Get<std::vector<bool>>("training")) {}

  void Run(Call& call) const {
    const std::vector<Table*> tables = call.GetTables();
    const Messages replies = Receive(call, Format(tables, kRows));
    for (int rank = 0; rank < shard.count; ++rank) {
      Require(rank == shard.rank || replies.tags()[rank][0] == call.Scalar<Word>("ticket"), "Rank ",
              shard.first + rank,
              " answered another lookup. On several ranks, call a sharded layer from one thread at "
              "a time.");
    }
    std::vector<Keys> keys;
    std::vector<float*> rows;
    for (size_t t = 0; t < tables.size(); ++t) {
      keys.push_back(call.Vector<Key>("keys", t));
      rows.push_back(call.StepOutput<float>("rows", t, {keys[t].size, tables[t]->dim()}));
    }
    const Workers workers = call.workers();
    workers.ForEach(tables.size(), [&](size_t t) {
      Assemble(*tables[t], t, keys[t], replies, MissingRow(training.at(t)), shard, rows[t],
               workers);
    });
  }
  std::vector<bool> training;  // By table.
};
DE_EXCHANGE_OP(AssembleRows)
    .Attr("training: list(bool)")
    .Input("keys: table_count * int64")
    .Input("ticket: int64")
    .Input("received: int64")
    .Input("received_sizes: int32")
    .Output("rows: table_count * float");

// Lists each table's distinct keys that this rank owns and that any rank has looked up.
struct OwnedKeys : ExchangeOp {
  using ExchangeOp::ExchangeOp;

  void Run(Call& call) const {
    const std::vector<Table*> tables = call.GetTables();
    const Messages requests = Receive(call, Format(tables, kKeys));
    for (size_t t = 0; t < tables.size(); ++t) {
      std::vector<Key> keys;
      for (const Key key : call.Vector<Key>("keys", t)) {
        if (shard.Owns(key)) keys.push_back(key);
      }
      for (int rank = 0; rank < shard.count; ++rank) {
        const Section& asked = requests.section(rank, t);
        keys.insert(keys.end(), asked.keys, asked.keys + asked.count);
      }
      Numbering numbering(keys.size());
      numbering.Add(keys, std::vector<Position>(keys.size()).data());
      call.SetVector("owned", t, numbering.keys());
    }
  }
};
DE_EXCHANGE_OP(OwnedKeys)
    .Input("keys: table_count * int64")
    .Input("received: int64")
    .Input("received_sizes: int32")
    .Output("owned: table_count * int64");

// Passes the rows on. Its gradient, in lookup.py, goes to the shadows as slices indexed by key.
struct AttachRows {
  void Run(Call& call) const {
    for (size_t t = 0; t < call.Count("rows"); ++t)
      call.Forward("attached", t, call.Input("rows", t));
  }
};
DE_OP(AttachRows)
    .Attr("table_name: string")
    .Attr("table_count: int >= 1")
    .Input("shadows: table_count * float")
    .Input("keys: table_count * int64")
    .Input("rows: table_count * float")
    .Output("attached: table_count * float");

struct Gradients {
  explicit Gradients(Call& call) : tables(call.GetTables()) {
    for (size_t t = 0; t < tables.size(); ++t) {
      keys.push_back(call.Vector<Key>("keys", t));
      rows.push_back(call.RowsFor(*tables[t], keys[t], "gradients", t));
    }
  }
  std::vector<Table*> tables;
  std::vector<Keys> keys;
  std::vector<Rows> rows;
};

// The step and the learning rates, on which all ranks must agree; and in the last word's lowest bit
// whether this rank wants the job to stop, which all thus learn in the same step. The first two
// rates travel as they are, and any others as a hash above that bit.
Tag Clock(const Call& call) {
  const auto rates = call.Vector<float>("learning_rates");
  Require(rates.size >= 1, "There must be a learning rate.");
  const float both[] = {rates[0], rates[rates.size > 1]};
  uint64_t others = 0;
  for (size_t i = 2; i < rates.size; ++i) {
    uint32_t bits;
    std::memcpy(&bits, &rates[i], sizeof bits);
    others = Mix64(others ^ bits);
  }
  Tag tag{call.Scalar<int64_t>("step"), 0, Word(others << 1 | call.Scalar<bool>("stop"))};
  std::memcpy(&tag[1], both, sizeof both);
  return tag;
}

std::string Describe(int rank, const Tag& clock) {
  float rates[2];
  std::memcpy(rates, &clock[1], sizeof rates);
  return absl::StrCat("rank ", rank, " is at step ", clock[0], " with learning rate ", rates[0],
                      rates[0] == rates[1] ? "" : absl::StrCat(" (", rates[1], " for rows)"));
}

struct PackGradients : ExchangeOp {
  using ExchangeOp::ExchangeOp;

  void Run(Call& call) const {
    const Gradients given(call);
    const size_t count = given.tables.size();
    const Messages messages =
        Send(call, Format(given.tables, kKeys | kRows),
             ByRank(count, [&](size_t t) { return CountByOwner(given.keys[t], shard); }),
             std::vector<Tag>(shard.count, Clock(call)));
    call.workers().ForEach(
        count, [&](size_t t) { Pack(t, given.keys[t], given.rows[t], messages, shard); });
  }
};
DE_EXCHANGE_OP(PackGradients)
    .Input("keys: table_count * int64")
    .Input("gradients: table_count * float")
    .Input("step: int64")
    .Input("learning_rates: float")
    .Input("stop: bool")
    .Output("sent: int64")
    .Output("sent_sizes: int32");

struct MergeGradients : ExchangeOp {
  using ExchangeOp::ExchangeOp;

  void Run(Call& call) const {
    const Gradients given(call);
    const size_t count = given.tables.size();
    const Messages messages = Receive(call, Format(given.tables, kKeys | kRows));
    const Tag clock = Clock(call);
    bool stop = clock[2] & 1;
    for (int rank = 0; rank < shard.count; ++rank) {
      const Tag& theirs = messages.tags()[rank];
      stop |= theirs[2] & 1;
      const bool same_others = theirs[2] >> 1 == clock[2] >> 1;
      if (rank == shard.rank || (theirs[0] == clock[0] && theirs[1] == clock[1] && same_others)) {
        continue;
      }
      Require(false, "The ranks' optimizers disagree: ", Describe(shard.first + shard.rank, clock),
              ", but ", Describe(shard.first + rank, theirs),
              same_others ? "" : ", and a table's own optimizer has another rate there",
              ". Whatever changes them, such as a callback, must decide alike on every rank: put "
              "de.keras.callbacks.MetricAverage() first.");
    }
    call.SetScalar("any_stop", stop);
    const Workers workers = call.workers();
    std::vector<std::optional<Merge>> merges(count);
    workers.ForEach(count, [&](size_t t) {
      merges[t].emplace(t, given.keys[t], given.rows[t], messages, shard);
    });
    std::vector<float*> sums(count);
    for (size_t t = 0; t < count; ++t) {
      const std::vector<Key>& keys = merges[t]->keys();
      call.SetVector("merged_keys", t, keys);
      if (shard.count == 1 && keys.size() == given.keys[t].size) {
        call.Forward("merged_gradients", t, call.Input("gradients", t));
      } else {
        sums[t] = call.StepOutput<float>("merged_gradients", t, {keys.size(), given.rows[t].dim});
      }
    }
    workers.ForEach(count, [&](size_t t) {
      if (sums[t]) merges[t]->Sum(sums[t], workers);
    });
  }
};
DE_EXCHANGE_OP(MergeGradients)
    .Input("keys: table_count * int64")
    .Input("gradients: table_count * float")
    .Input("step: int64")
    .Input("learning_rates: float")
    .Input("stop: bool")
    .Input("received: int64")
    .Input("received_sizes: int32")
    .Output("merged_keys: table_count * int64")
    .Output("merged_gradients: table_count * float")
    .Output("any_stop: bool");

struct ExplainCalls {
  void Run(Call& call) const {
    call.SetScalar<tf::tstring>(
        "text",
        ExplainMismatch(call.Scalar<int32_t>("rank"), call.Scalar<Word>("signature"),
                        call.Scalar<int32_t>("other_rank"), call.Scalar<Word>("other_signature")));
  }
};
DE_OP(ExplainCalls)
    .Input("rank: int32")
    .Input("signature: int64")
    .Input("other_rank: int32")
    .Input("other_signature: int64")
    .Output("text: string");

// One step of all tables, each by the optimizer that `table_optimizers` gives it.
struct ApplyGradients {
  explicit ApplyGradients(Attributes attributes)
      : rules(attributes.Get<std::vector<std::string>>("rules")),
        table_optimizers(attributes.Get<std::vector<int>>("table_optimizers")) {}

  void Run(Call& call) const {
    const Gradients given(call);
    const size_t count = given.tables.size();
    const auto scales = call.Vector<float>("gradient_scales");
    const auto clips = call.Vector<float>("clip_values");
    const auto decays = call.Vector<float>("weight_decays");
    const auto trainers = call.Vector<int64_t>("trainers");
    Require(table_optimizers.size() == count && scales.size == count && clips.size == count &&
                decays.size == count && trainers.size == count,
            "Each table needs one optimizer, gradient scale, clip value, decay and trainer.");
    std::vector<Update> by_optimizer;
    for (size_t o = 0; o < rules.size(); ++o) {
      const tf::Tensor &rate = call.Input("learning_rates", o), &step = call.Input("steps", o);
      Require(rate.dims() == 0 && step.dims() == 0, "A learning rate and a step must be scalars.");
      by_optimizer.push_back({rules[o], call.Vector<float>("settings", o), rate.scalar<float>()(),
                              step.scalar<int64_t>()()});
    }
    std::vector<Table::Gradients> by_table;
    for (size_t t = 0; t < count; ++t) {
      Require(size_t(table_optimizers[t]) < rules.size(), "Table ", t, " names no optimizer.");
      Update update = by_optimizer[table_optimizers[t]];
      update.gradient_scale = scales[t];
      update.clip_value = clips[t];
      update.weight_decay = decays[t];
      update.trainer = trainers[t];
      by_table.push_back({given.tables[t], given.keys[t], given.rows[t].data, std::move(update)});
    }
    Table::Apply(by_table, call.workers());
  }
  std::vector<std::string> rules;  // By optimizer.
  std::vector<int> table_optimizers;
};
DE_OP(ApplyGradients)
    .Attr("rules: list(string)")
    .Attr("table_optimizers: list(int)")
    .Attr("table_count: int >= 1")
    .Attr("optimizer_count: int >= 1")
    .Input("tables: table_count * resource")
    .Input("keys: table_count * int64")
    .Input("gradients: table_count * float")
    .Input("steps: optimizer_count * int64")
    .Input("learning_rates: optimizer_count * float")
    .Input("settings: optimizer_count * float")
    .Input("gradient_scales: float")
    .Input("clip_values: float")
    .Input("weight_decays: float")
    .Input("trainers: int64");

}  // namespace
}  // namespace de
