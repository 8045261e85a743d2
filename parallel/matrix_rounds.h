// Work on whole matrices, of which each rank holds only pieces. Every matrix goes to one rank of
// all the replicas, in rounds that bound the memory, and the results return to all who hold it.
#pragma once

#include <span>

#include "nn/flat_buffer.h"
#include "parallel/mesh.h"

namespace switchyard::parallel {

// Matrices of one shape, dealt evenly to the ranks of `shards` and their replicas. In its
// functions, `tensors` has one shaped like each of the pieces that were planned for.
class MatrixRound {
 public:
  // The elements that a rank holds of a matrix.
  struct Fragment {
    int64_t rank;
    size_t piece;  // These two mean something only on that rank.
    int64_t in_piece;
    int64_t count;
  };
  // In order, the fragments make up each run of columns in turn, row by row.
  using Matrix = std::vector<Fragment>;
  struct Shape {
    int64_t rows;
    std::vector<int64_t> widths;  // Of the runs of columns that tensor parallelism has cut.

    bool operator==(const Shape&) const = default;
  };

  MatrixRound(Shape shape, std::span<const Matrix> matrices, Group shards, Group replicas);

  // A copy of what this rank contributes, flat.
  Tensor pack(const std::vector<Tensor>& tensors, const at::TensorOptions& options) const;
  // Exchanges that, or something computed from it element by element, for this rank's matrices.
  Tensor assemble(const Tensor& packed) const;
  // The way back: adds `factor` times every rank's results to the tensors.
  void add_back(const std::vector<Tensor>& tensors, const Tensor& x_BMN, double factor) const;

 private:
  Shape shape_;
  Group shards_;
  Group replicas_;
  std::vector<std::vector<Fragment>> held_;  // By the replica that works on them.
  std::vector<int64_t> send_counts_;
  std::vector<int64_t> receive_counts_;
  int64_t num_matrices_ = 0;
  std::vector<int64_t> sizes_;   // Of those matrices' fragments,
  std::vector<size_t> arrival_;  // and their indices in the order in which they arrive.
};

// `parameters` are matrices or stacks of experts, the same on every rank. All ranks call this, and
// then run all their rounds in order. A matrix that one rank holds whole stays there, and no rank
// gets more than `elements` in a round, unless one matrix has more.
std::vector<MatrixRound> plan_rounds(const std::vector<nn::NamedParameter>& parameters,
                                     const std::vector<nn::Piece>& pieces, const Mesh& mesh,
                                     int64_t elements);

}  // namespace switchyard::parallel
