#include "parallel/backends/mpi_backend.h"

#include <c10/util/accumulate.h>

#include <atomic>
#include <thread>

#include "base/log.h"

namespace switchyard::parallel {
namespace {

using at::Tensor;

// Everything that MPI reads while a collective is in flight lives here until it is done.
class MpiWork final : public c10d::Work {
 public:
  MpiWork(const char* name, const MpiBackend::Settings& settings, std::vector<Tensor> tensors)
      : waiting_(settings.waiting), progress_(settings.progress), tensors_(std::move(tensors)) {
    for (const Tensor& tensor : tensors_) {
      TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), name, " needs contiguous CPU tensors");
    }
    if (progress_) progress_->add_operation();
  }
  ~MpiWork() override { leave_background(); }

  MPI_Request* new_request() { return &requests_.emplace_back(MPI_REQUEST_NULL); }
  const int* keep(std::vector<int> numbers) {
    return arrays_.emplace_back(std::move(numbers)).data();
  }

  bool isCompleted() override {
    int done = 0;
    MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE);
    return done != 0;
  }

  bool wait(std::chrono::milliseconds) override {
    leave_background();
    for (const log::Stopwatch watch; !isCompleted();) {
      if (aborted_) {
        for (MPI_Request& request : requests_) MPI_Cancel(&request);
        MPI_Waitall(static_cast<int>(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE);
        return false;
      }
      if (waiting_ == MpiBackend::Waiting::kAsleep && watch.seconds() > 1e-3) {
        const double nap = std::min(watch.seconds() / 10, 0.02);
        std::this_thread::sleep_for(std::chrono::duration<double>(nap));
      } else {
        std::this_thread::yield();  // The rank that we wait for may need this core.
      }
    }
    return true;
  }

  void abort() override { aborted_ = true; }

 private:
  void leave_background() {
    if (progress_) std::exchange(progress_, nullptr)->remove_operation();
  }

  MpiBackend::Waiting waiting_;
  std::shared_ptr<MpiProgress> progress_;
  std::atomic<bool> aborted_ = false;
  std::vector<Tensor> tensors_;
  std::vector<MPI_Request> requests_;
  std::vector<std::vector<int>> arrays_;
};

int to_count(int64_t count) {
  TORCH_CHECK(count <= INT_MAX, "MPI cannot count to ", count);
  return static_cast<int>(count);
}

// A run of bytes as one element. MPI counts in 32 bits; this puts the limit out of reach.
class Bytes {
 public:
  explicit Bytes(int64_t count) {
    constexpr int64_t kBlock = 1 << 30;
    if (count <= kBlock) {
      MPI_Type_contiguous(to_count(count), MPI_BYTE, &type_);
    } else {
      const Bytes block(kBlock);
      const int counts[] = {to_count(count / kBlock), to_count(count % kBlock)};
      const MPI_Aint starts[] = {0, count - counts[1]};
      const MPI_Datatype types[] = {block.get(), MPI_BYTE};
      MPI_Type_create_struct(2, counts, starts, types, &type_);
    }
    MPI_Type_commit(&type_);
  }
  explicit Bytes(const Tensor& tensor) : Bytes(static_cast<int64_t>(tensor.nbytes())) {}
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  ~Bytes() { MPI_Type_free(&type_); }  // Operations already started keep it.

  MPI_Datatype get() const { return type_; }

 private:
  MPI_Datatype type_ = MPI_DATATYPE_NULL;
};

int rows_of(const Tensor& tensor) { return to_count(tensor.dim() > 0 ? tensor.size(0) : 1); }

MPI_Datatype number_type(at::ScalarType dtype) {
  if (dtype == at::kFloat) return MPI_FLOAT;
  if (dtype == at::kDouble) return MPI_DOUBLE;
  TORCH_CHECK(dtype == at::kLong, "MPI cannot add up ", dtype);
  return MPI_INT64_T;
}

int ask(int (*query)(MPI_Comm, int*), MPI_Comm communicator) {
  int answer = 0;
  query(communicator, &answer);
  return answer;
}

}  // namespace

MpiBackend::MpiBackend(MPI_Comm communicator, Settings settings)
    : Backend(ask(MPI_Comm_rank, communicator), ask(MPI_Comm_size, communicator)),
      communicator_(communicator),
      settings_(std::move(settings)) {}

MpiBackend::WorkPtr MpiBackend::allreduce(std::vector<Tensor>& tensors,
                                          const c10d::AllreduceOptions& options) {
  TORCH_CHECK(options.reduceOp == c10d::ReduceOp::SUM, "all-reduce over MPI only sums");
  auto work = c10::make_intrusive<MpiWork>("all-reduce", settings_, tensors);
  for (const Tensor& piece : tensors.at(0).detach().view(-1).split(1 << 28)) {
    MPI_Iallreduce(MPI_IN_PLACE, piece.data_ptr(), rows_of(piece), number_type(piece.scalar_type()),
                   MPI_SUM, communicator_, work->new_request());
  }
  return work;
}

MpiBackend::WorkPtr MpiBackend::broadcast(std::vector<Tensor>& tensors,
                                          const c10d::BroadcastOptions& options) {
  auto work = c10::make_intrusive<MpiWork>("broadcast", settings_, tensors);
  const Tensor& tensor = tensors.at(0);
  MPI_Ibcast(tensor.data_ptr(), 1, Bytes(tensor).get(), to_count(options.rootRank), communicator_,
             work->new_request());
  return work;
}

MpiBackend::WorkPtr MpiBackend::_allgather_base(Tensor& output, Tensor& input,
                                                const c10d::AllgatherOptions&) {
  TORCH_CHECK(output.nbytes() == input.nbytes() * getSize(), "all-gather cannot put ", getSize(),
              " of ", input.sizes(), " into ", output.sizes());
  auto work = c10::make_intrusive<MpiWork>("all-gather", settings_, std::vector{output, input});
  const Bytes part(input);
  const void* mine = static_cast<char*>(output.data_ptr()) + getRank() * input.nbytes();
  MPI_Iallgather(input.const_data_ptr() == mine ? MPI_IN_PLACE : input.const_data_ptr(), 1,
                 part.get(), output.data_ptr(), 1, part.get(), communicator_, work->new_request());
  return work;
}

MpiBackend::WorkPtr MpiBackend::alltoall_base(Tensor& output, Tensor& input,
                                              std::vector<int64_t>& output_rows,
                                              std::vector<int64_t>& input_rows,
                                              const c10d::AllToAllOptions&) {
  TORCH_CHECK(output.dtype() == input.dtype() && output.sizes().slice(1) == input.sizes().slice(1),
              "all-to-all cannot move rows of ", input.sizes(), " into ", output.sizes());
  auto work = c10::make_intrusive<MpiWork>("all-to-all", settings_, std::vector{output, input});
  const auto counts_and_starts = [&](const Tensor& tensor, std::vector<int64_t> rows) {
    if (rows.empty()) rows.assign(getSize(), tensor.size(0) / getSize());
    TORCH_CHECK(std::ssize(rows) == getSize() && c10::sum_integers(rows) == rows_of(tensor),
                "all-to-all cannot split ", tensor.size(0), " rows as ", at::IntArrayRef(rows));
    std::vector<int> counts(rows.begin(), rows.end());
    std::vector<int> starts(rows.size());
    std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
    return std::pair(work->keep(std::move(counts)), work->keep(std::move(starts)));
  };
  const auto [send_counts, send_starts] = counts_and_starts(input, input_rows);
  const auto [receive_counts, receive_starts] = counts_and_starts(output, output_rows);
  const Bytes row(c10::multiply_integers(input.sizes().slice(1)) * input.element_size());
  MPI_Ialltoallv(input.const_data_ptr(), send_counts, send_starts, row.get(), output.data_ptr(),
                 receive_counts, receive_starts, row.get(), communicator_, work->new_request());
  return work;
}

MpiBackend::WorkPtr MpiBackend::send(std::vector<Tensor>& tensors, int to, int tag) {
  auto work = c10::make_intrusive<MpiWork>("send", settings_, tensors);
  const Tensor& tensor = tensors.at(0);
  MPI_Isend(tensor.const_data_ptr(), 1, Bytes(tensor).get(), to, tag, communicator_,
            work->new_request());
  return work;
}

MpiBackend::WorkPtr MpiBackend::recv(std::vector<Tensor>& tensors, int from, int tag) {
  auto work = c10::make_intrusive<MpiWork>("receive", settings_, tensors);
  const Tensor& tensor = tensors.at(0);
  MPI_Irecv(tensor.data_ptr(), 1, Bytes(tensor).get(), from, tag, communicator_,
            work->new_request());
  return work;
}

MpiBackend::WorkPtr MpiBackend::recvAnysource(std::vector<Tensor>& tensors, int tag) {
  return recv(tensors, MPI_ANY_SOURCE, tag);
}

}  // namespace switchyard::parallel
