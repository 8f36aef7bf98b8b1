// Ops on one table that involve no other rank.
#include "../core/cpu.h"
#include "kernel.h"

namespace de {
namespace {

struct Create {
  explicit Create(Attributes attributes)
      : name(attributes.Get<std::string>("table_name")),
        distribution(attributes.Get<std::string>("distribution")) {}

  void Run(Call& call) const {
    const auto mean = call.Vector<float>("mean"), default_row = call.Vector<float>("default_row");
    Initializer initializer{distribution == "constant"  ? Distribution::kConstant
                            : distribution == "uniform" ? Distribution::kUniform
                            : distribution == "normal"  ? Distribution::kNormal
                                                        : Distribution::kTruncatedNormal,
                            {mean.begin(), mean.end()},
                            call.Scalar<float>("spread"),
                            static_cast<uint64_t>(call.Scalar<int64_t>("seed"))};
    auto* resource = new TableResource(name, std::move(initializer),
                                       std::vector<float>(default_row.begin(), default_row.end()));
    // The table lives as long as a tensor holds its handle.
    call.SetScalar("table", tf::ResourceHandle::MakeRefCountingHandle(
                                resource, call.context()->device()->name(), {}, {}));
  }
  std::string name, distribution;
};
DE_OP(Create)
    .Attr("table_name: string")
    .Attr("distribution: {'constant', 'uniform', 'normal', 'truncated_normal'}")
    .Input("mean: float")
    .Input("spread: float")
    .Input("seed: int64")
    .Input("default_row: float")
    .Output("table: resource")
    .SetIsStateful();

struct Status {
  void Run(Call& call) const {
    const Table::Status status = call.GetTable().status();
    call.SetScalar<int64_t>("rows", status.rows);
    call.SetScalar<int64_t>("version", status.version);
  }
};
DE_OP(Status).Input("table: resource").Output("rows: int64").Output("version: int64");

struct Digest {
  void Run(Call& call) const {
    call.SetScalar<int64_t>("digest", call.GetTable().Digest(call.workers()));
  }
};
DE_OP(Digest).Input("table: resource").Output("digest: int64");

struct Read {
  void Run(Call& call) const {
    const Table& table = call.GetTable();
    const Keys keys = call.Vector<Key>("keys");
    float* rows = call.Output<float>("rows", 0, {keys.size, table.dim()});
    table.Read(keys, Table::Missing::kDefaultRow, rows, call.workers());
  }
};
DE_OP(Read).Input("table: resource").Input("keys: int64").Output("rows: float");

struct Export {
  void Run(Call& call) const {
    const Table& table = call.GetTable();
    table.Export([&](size_t count) {
      return std::pair(call.Output<Key>("keys", 0, {count}),
                       call.Output<float>("rows", 0, {count, table.dim()}));
    });
  }
};
DE_OP(Export).Input("table: resource").Output("keys: int64").Output("rows: float");

struct Scan {
  explicit Scan(Attributes attributes) : column_count(attributes.Get<int>("column_count")) {}

  void Run(Call& call) const {
    const Table& table = call.GetTable();
    const size_t count = call.Scalar<int64_t>("count");
    const auto widths = call.Vector<int64_t>("widths");
    Require(widths.size == column_count, "There must be one width for each column.");
    Require(count <= table.status().rows, "Table '", table.name(), "' has fewer than ", count,
            " rows. Did it change while it was being saved?");
    std::vector<Span<float>> columns;
    for (size_t c = 0; c < widths.size; ++c) {
      const size_t width = widths[c];
      columns.emplace_back(call.Output<float>("columns", c, {count, width}), count * width);
    }
    call.SetScalar<int64_t>(
        "non_finite", table.Scan(call.Scalar<int64_t>("version"), call.Scalar<int64_t>("start"),
                                 count, call.Output<Key>("keys", 0, {count}), columns));
  }
  size_t column_count;
};
DE_OP(Scan)
    .Attr("column_count: int >= 1")
    .Input("table: resource")
    .Input("version: int64")
    .Input("start: int64")
    .Input("count: int64")
    .Input("widths: int64")
    .Output("keys: int64")
    .Output("columns: column_count * float")
    .Output("non_finite: int64");

struct Upsert {
  explicit Upsert(Attributes attributes) : shard(attributes.GetShard()) {}

  void Run(Call& call) const {
    Table& table = call.GetTable();
    const Keys keys = call.Vector<Key>("keys");
    table.Upsert(keys, call.RowsFor(table, keys, "rows").data, shard);
  }
  Shard shard;
};
DE_OP(Upsert)
    .Attr("rank: int")
    .Attr("ranks: int")
    .Input("table: resource")
    .Input("keys: int64")
    .Input("rows: float");

struct Load {
  explicit Load(Attributes attributes) : shard(attributes.GetShard()) {}

  void Run(Call& call) const {
    std::vector<Span<const float>> columns;
    for (size_t c = 0; c < call.Count("columns"); ++c) {
      columns.push_back(Values<float>(call.Input("columns", c)));
    }
    call.GetTable().Load(call.Vector<Key>("keys"), columns, shard);
  }
  Shard shard;
};
DE_OP(Load)
    .Attr("rank: int")
    .Attr("ranks: int")
    .Attr("column_count: int >= 1")
    .Input("table: resource")
    .Input("keys: int64")
    .Input("columns: column_count * float");

struct Remove {
  void Run(Call& call) const { call.GetTable().Remove(call.Vector<Key>("keys")); }
};
DE_OP(Remove).Input("table: resource").Input("keys: int64");

struct Clear {
  void Run(Call& call) const { call.GetTable().Clear(); }
};
DE_OP(Clear).Input("table: resource");

struct ResetState {
  void Run(Call& call) const {
    const auto widths = call.Vector<int64_t>("widths");
    const auto fills = call.Vector<float>("fills");
    Require(widths.size == fills.size, "There must be one starting value for each column.");
    std::vector<StateSpec> state;
    for (size_t c = 0; c < widths.size; ++c) state.push_back({size_t(widths[c]), fills[c]});
    call.GetTable().ResetState(state, call.Scalar<int64_t>("trainer"));
  }
};
DE_OP(ResetState)
    .Input("table: resource")
    .Input("widths: int64")
    .Input("fills: float")
    .Input("trainer: int64");

struct Swap {
  void Run(Call& call) const { call.GetTable().Swap(call.GetTable("other")); }
};
DE_OP(Swap).Input("table: resource").Input("other: resource");

struct CpuPath {
  void Run(Call& call) const {
    call.SetScalar<tf::tstring>("path", UsesAvx2() ? "avx2" : "portable");
  }
};
DE_OP(CpuPath).Output("path: string");

}  // namespace
}  // namespace de
