// What the code generators share: a fused group as statements in a loop over rows and columns.
#pragma once

#include <fmt/format.h>

#include <set>

#include "compile/codegen/codegen.h"

namespace switchyard::compile {

class KernelWriter {
 public:
  KernelWriter(const KernelWriter&) = delete;
  KernelWriter& operator=(const KernelWriter&) = delete;
  virtual ~KernelWriter() = default;

 protected:
  // One way of walking through one buffer.
  struct Access {
    ValueId value;
    Sizes strides;
    Expr offset;
    bool sums_rows = false;  // A run of rows shares one row of the buffer.

    bool operator==(const Access&) const = default;
  };

  struct Statement {
    const Node* node;
    ValueId result;
    bool per_row;            // Computed once for the row, outside the loops over columns.
    int pass = 0;            // The first pass over the row in which its operands are known.
    std::vector<int> inner;  // Per operand: the statement that makes it, or -1 if it is in memory.
    std::vector<int> loads;  // Per operand: its access, or -1.
    int store = -1;

    Reduction reduction() const { return node->scalarized->reduction; }
    const char* fold() const;        // The prelude's name for that,
    const char* fold_start() const;  // and its result over nothing.
  };

  // One walk along a row. Per-element values of earlier ones are computed again: that is cheaper
  // than keeping them.
  struct Pass {
    int index;
    std::vector<const Statement*> statements;
    std::vector<const Statement*> reductions;  // Among those.
    std::set<int> loads;                       // The accesses that move along the row,
    std::set<int> stores;                      // and likewise.
  };

  KernelWriter(const Graph& graph, const Group& group, const std::vector<bool>& escapes);

  virtual void write_pass(const Pass& pass) = 0;
  // Where an access stands in the loop over a row.
  virtual std::string element(int access) const = 0;

  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    const std::string text = fmt::format(format, std::forward<Args>(args)...);
    depth_ -= text == "}";
    kernel_.source += std::string(2 * depth_, ' ') + text + "\n";
    depth_ += text.ends_with('{');
  }

  // From `row`, `buffers` and the symbols: all the work of one row, or of a part of it.
  void write_row();
  // `total` is over the whole row.
  void finish_reduction(const Statement& statement, const std::string& total);
  void define(const Statement& statement, const std::string& code, bool store);
  std::string expression(const Statement& statement) const;
  std::string_view type_of(const Statement& statement) const;  // In a register.
  size_t buffer_of(const Access& access) const;
  Expr rows() const { return product({loop_.begin(), loop_.begin() + row_dims_}); }
  Expr columns() const { return product({loop_.begin() + row_dims_, loop_.end()}); }
  // Runs of rows, each of which one thread has to take in order.
  int64_t rows_per_item() const;
  bool moves_along_row(int access) const;
  // Whether it takes one step from each column to the next, though they have several dimensions.
  bool has_one_stride(int access) const;
  // How far from its row's start an access stands at column `j`, a C++ expression.
  std::string column_offset(int access, const std::string& j) const;
  Kernel finish(const std::string& name, Expr items, Expr elements_per_item);

  const Graph& graph_;
  std::vector<Statement> statements_;
  std::vector<Access> accesses_;
  Sizes loop_;
  ptrdiff_t row_dims_ = 0;     // The first of those. The others count columns.
  bool by_rows_ = false;       // Some work is per row, so rows and columns stay apart.
  std::string row_stores_if_;  // Where threads share a row, the condition that picks one of them.
  Kernel kernel_;

 private:
  int add_access(Access access, std::vector<ValueId>& buffers);
  void add_statement(const Node& node, const std::vector<bool>& escapes);
  void merge_dims();
  int last_pass() const;
  Pass plan_pass(int index) const;
  void declare_pointers();
  void find_shareable_buffers();
  Expr count_bytes() const;

  size_t depth_ = 0;
};

}  // namespace switchyard::compile
