// What joins the core to TensorFlow: checked access to a kernel's tensors, and exceptions as
// errors.
#pragma once

#include <algorithm>
#include <optional>
#include <thread>

#include "../core/rows.h"
#include "../core/table.h"
#include "absl/strings/str_join.h"
#include "step_allocator.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/platform/threadpool.h"

namespace de {

namespace tf = ::tensorflow;

struct TableResource : tf::ResourceBase {
  template <class... Arguments>
  explicit TableResource(Arguments&&... arguments) : table(std::forward<Arguments>(arguments)...) {}
  std::string DebugString() const override { return "Table '" + table.name() + "'"; }

  Table table;
};

inline void Check(const absl::Status& status) {
  if (!status.ok()) throw status;
}

template <class T>
Span<const T> Values(const tf::Tensor& tensor) {
  return {tensor.flat<T>().data(), static_cast<size_t>(tensor.NumElements())};
}

inline std::vector<std::string> Strings(const tf::Tensor& tensor) {
  std::vector<std::string> strings;
  for (const tf::tstring& text : Values<tf::tstring>(tensor)) strings.emplace_back(text);
  return strings;
}

inline Table::Missing MissingRow(bool training) {
  return training ? Table::Missing::kInitialRow : Table::Missing::kDefaultRow;
}

// Each rank's thread pool is as large as the host, but ranks on one host work at the same moments.
inline int CoresOfThisRank() {
  static const int cores = [] {
    const char* ranks = std::getenv("HOROVOD_LOCAL_SIZE");
    if (!ranks) ranks = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
    const int sharing = std::max(ranks ? std::atoi(ranks) : 1, 1);
    return std::max<int>(std::thread::hardware_concurrency() / sharing, 1);
  }();
  return cores;
}

// One run of a kernel. Inputs and outputs go by their name in the op and their place in its list.
class Call {
 public:
  explicit Call(tf::OpKernelContext* context) : context_(context) {}

  size_t Count(const char* name) const { return Inputs(name).size(); }

  const tf::Tensor& Input(const char* name, size_t i = 0) const {
    const tf::OpInputList list = Inputs(name);
    Require(i < size_t(list.size()), "'", name, "' has no entry ", i, ".");
    return list[i];
  }

  template <class T>
  T Scalar(const char* name) const {
    Require(Input(name).dims() == 0, "'", name, "' must be a scalar.");
    return Input(name).scalar<T>()();
  }

  template <class T>
  Span<const T> Vector(const char* name, size_t i = 0) const {
    const tf::Tensor& tensor = Input(name, i);
    Require(tensor.dims() == 1, "'", name, "' must be a vector, but has rank ", tensor.dims(), ".");
    return Values<T>(tensor);
  }

  Rows Matrix(const char* name, size_t i = 0) const {
    const tf::Tensor& tensor = Input(name, i);
    Require(tensor.dims() == 2, "'", name, "' must be a matrix, but has rank ", tensor.dims(), ".");
    return {Values<float>(tensor).data, static_cast<size_t>(tensor.dim_size(0)),
            static_cast<size_t>(tensor.dim_size(1))};
  }

  // A matrix that must hold one row of `table` for each of `keys`.
  Rows RowsFor(const Table& table, Keys keys, const char* name, size_t i = 0) const {
    const Rows rows = Matrix(name, i);
    Require(rows.count == keys.size && rows.dim == table.dim(), "Table '", table.name(), "' needs ",
            name, " of shape [", keys.size, ", ", table.dim(), "], but got [", rows.count, ", ",
            rows.dim, "].");
    return rows;
  }

  Table& GetTable(const char* name = "table", size_t i = 0) {
    const tf::Tensor& handle = Input(name, i);
    Require(handle.dims() == 0, "'", name, "' must be the handle of one table.");
    Check(
        tf::LookupResource(context_, handle.scalar<tf::ResourceHandle>()(), &held_.emplace_back()));
    return held_.back()->table;
  }

  std::vector<Table*> GetTables() {
    std::vector<Table*> tables;
    for (size_t t = 0; t < Count("tables"); ++t) tables.push_back(&GetTable("tables", t));
    return tables;
  }

  template <class T>
  T* Output(const char* name, size_t i, const tf::TensorShape& shape) const {
    tf::Tensor* tensor;
    Check(Outputs(name).allocate(i, shape, &tensor));
    return tensor->flat<T>().data();
  }

  template <class T>
  T* Output(const char* name, size_t i, std::initializer_list<size_t> sizes) const {
    return Output<T>(name, i, ShapeOf(sizes));
  }

  // An output that every step makes anew, and that may be large.
  template <class T>
  T* StepOutput(const char* name, size_t i, const tf::TensorShape& shape) const {
    if (size_t(shape.num_elements()) < Recycler::kLeastBytes / sizeof(T)) {
      return Output<T>(name, i, shape);
    }
    tf::Tensor tensor(StepAllocator::Get(), tf::DataTypeToEnum<T>::value, shape);
    if (!tensor.IsInitialized()) throw std::bad_alloc();
    Forward(name, i, tensor);
    return tensor.flat<T>().data();
  }

  template <class T>
  T* StepOutput(const char* name, size_t i, std::initializer_list<size_t> sizes) const {
    return StepOutput<T>(name, i, ShapeOf(sizes));
  }

  // An output with the shape of an input, and with its memory if no other op needs that.
  float* OutputOver(const char* name, const char* input, size_t i) const {
    const tf::TensorShape& shape = Input(input, i).shape();
    int first_input, first_output, end;
    Check(context_->op_kernel().InputRange(input, &first_input, &end));
    Check(context_->op_kernel().OutputRange(name, &first_output, &end));
    tf::Tensor* tensor;
    if (context_->forward_input_to_output_with_shape(first_input + i, first_output + i, shape,
                                                     &tensor)) {
      return tensor->flat<float>().data();
    }
    return StepOutput<float>(name, i, shape);
  }

  template <class T>
  void SetScalar(const char* name, T value) const {
    *Output<T>(name, 0, tf::TensorShape()) = value;
  }

  template <class T>
  void SetVector(const char* name, size_t i, const std::vector<T>& values) const {
    std::copy(values.begin(), values.end(), Output<T>(name, i, {values.size()}));
  }

  void SetStrings(const char* name, const std::vector<std::string>& values) const {
    std::copy(values.begin(), values.end(), Output<tf::tstring>(name, 0, {values.size()}));
  }

  void Forward(const char* name, size_t i, const tf::Tensor& tensor) const {
    Outputs(name).set(i, tensor);
  }

  Workers workers() const {
    const auto* pool = context_->device()->tensorflow_cpu_worker_threads();
    return Workers(
        std::min(pool->num_threads, CoresOfThisRank()),
        [pool](std::function<void()> task) { pool->workers->Schedule(std::move(task)); });
  }

  // Names the tables that the kernel has asked for, such as "table 'a', table 'b'".
  std::string DescribeTables() const {
    std::vector<std::string> names;
    for (const auto& held : held_) {
      const std::string name = "table '" + held->table.name() + "'";
      if (std::find(names.begin(), names.end(), name) == names.end()) names.push_back(name);
    }
    return absl::StrJoin(names, ", ");
  }

  tf::OpKernelContext* context() const { return context_; }

 private:
  static tf::TensorShape ShapeOf(std::initializer_list<size_t> sizes) {
    tf::TensorShape shape;
    for (size_t size : sizes) Check(shape.AddDimWithStatus(size));
    return shape;
  }

  tf::OpInputList Inputs(const char* name) const {
    tf::OpInputList list;
    Check(context_->input_list(name, &list));
    return list;
  }

  tf::OpOutputList Outputs(const char* name) const {
    tf::OpOutputList list;
    Check(context_->output_list(name, &list));
    return list;
  }

  tf::OpKernelContext* context_;
  std::vector<tf::core::RefCountPtr<TableResource>> held_;
};

class Attributes {
 public:
  explicit Attributes(tf::OpKernelConstruction* construction) : construction_(construction) {}

  template <class T>
  T Get(const char* name) const {
    T value;
    Check(construction_->GetAttr(name, &value));
    return value;
  }

  Shard GetShard() const {
    const Shard shard{Get<int>("rank"), Get<int>("ranks")};
    Require(shard.rank >= 0 && shard.rank < shard.count, "There is no rank ", shard.rank, " among ",
            shard.count, ".");
    return shard;
  }

  Table::Part GetPart() const { return Get<bool>("counters") ? Table::kCounters : Table::kRows; }

 private:
  tf::OpKernelConstruction* construction_;
};

template <class Work>
absl::Status Guarded(const Work& work) {
  try {
    work();
    return absl::OkStatus();
  } catch (const absl::Status& status) {
    return status;
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("An allocation failed.");
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(error.what());
  }
}

// The kernel of an `Op`, which is built from Attributes and has `void Run(Call&) const`.
template <class Op>
class Kernel : public tf::OpKernel {
 public:
  explicit Kernel(tf::OpKernelConstruction* construction) : OpKernel(construction) {
    OP_REQUIRES_OK(construction, Guarded([&] {
                     if constexpr (std::is_constructible_v<Op, Attributes>) {
                       op_.emplace(Attributes(construction));
                     } else {
                       op_.emplace();
                     }
                   }));
  }

  void Compute(tf::OpKernelContext* context) override {
    Call call(context);
    absl::Status status = Guarded([&] { op_->Run(call); });
    if (absl::IsResourceExhausted(status) && !call.DescribeTables().empty()) {
      status = absl::ResourceExhaustedError(
          absl::StrCat("There is no memory left for ", call.DescribeTables(),
                       ". Bound the tables with max_rows=, or use more hosts. ", status.message()));
    }
    OP_REQUIRES_OK(context, status);
  }

 private:
  std::optional<Op> op_;
};

// Registers `Op` as the op "DynamicEmbedding<Op>", whose inputs and outputs follow the macro.
// Static shapes are set in Python, where the tables' widths are known.
#define DE_OP(Op)                                                                           \
  REGISTER_KERNEL_BUILDER(Name("DynamicEmbedding" #Op).Device(tf::DEVICE_CPU), Kernel<Op>); \
  REGISTER_OP("DynamicEmbedding" #Op).SetShapeFn(tf::shape_inference::UnknownShape)

}  // namespace de
