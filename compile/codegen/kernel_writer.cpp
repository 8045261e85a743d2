#include "compile/codegen/kernel_writer.h"

#include <fmt/ranges.h>

#include "compile/passes/scalarize.h"

namespace switchyard::compile {

const char* KernelWriter::Statement::fold() const {
  if (reduction() == Reduction::kMax) return "Max";
  return reduction() == Reduction::kMin ? "Min" : "Sum";
}

const char* KernelWriter::Statement::fold_start() const {
  if (reduction() == Reduction::kMax) return "-infinity()";
  return reduction() == Reduction::kMin ? "infinity()" : "0";
}

KernelWriter::KernelWriter(const Graph& graph, const Group& group, const std::vector<bool>& escapes)
    : graph_(graph) {
  const std::optional<Loop> loop = common_loop(graph, group);
  TORCH_INTERNAL_ASSERT(loop, "a kernel's nodes share no loop");
  loop_ = loop->sizes;
  by_rows_ = loop->row_dims.has_value();
  row_dims_ = static_cast<ptrdiff_t>(loop->row_dims.value_or(loop_.size() - 1));
  for (const int n : group) add_statement(graph.nodes[n], escapes);
  merge_dims();
}

int KernelWriter::add_access(Access access, std::vector<ValueId>& buffers) {
  if (std::ranges::count(buffers, access.value) == 0) buffers.push_back(access.value);
  const auto index = std::ranges::find(accesses_, access) - accesses_.begin();
  if (index == std::ssize(accesses_)) accesses_.push_back(std::move(access));
  return static_cast<int>(index);
}

void KernelWriter::add_statement(const Node& node, const std::vector<bool>& escapes) {
  Statement statement{&node, node.outputs[0], by_rows_ && is_per_row(node)};
  for (const View& operand : node.scalarized->operands) {
    const auto source = std::ranges::find(statements_, operand.value, &Statement::result);
    if (source == statements_.end()) {
      statement.inner.push_back(-1);
      statement.loads.push_back(
          add_access({operand.value, strides_along(loop_, operand.layout), operand.layout.offset},
                     kernel_.reads));
    } else {
      statement.inner.push_back(static_cast<int>(source - statements_.begin()));
      statement.loads.push_back(-1);
      statement.pass =
          std::max(statement.pass, source->pass + (source->reduction() != Reduction::kNone));
    }
  }
  if (escapes[statement.result]) {
    statement.store = add_access(
        {statement.result, result_strides(loop_, node, graph_), 0, node.scalarized->sums_rows},
        kernel_.writes);
  }
  statements_.push_back(std::move(statement));
}

// Joins neighbouring dimensions that every buffer walks through as one.
void KernelWriter::merge_dims() {
  for (auto d = std::ssize(loop_) - 1; d > 0; --d) {
    const auto continues = [&](const Access& a) {
      return a.strides[d - 1] == a.strides[d] * loop_[d];
    };
    if ((by_rows_ && d == row_dims_) || !std::ranges::all_of(accesses_, continues)) continue;
    for (Access& access : accesses_) access.strides.erase(access.strides.begin() + d - 1);
    loop_[d - 1] = loop_[d - 1] * loop_[d];
    loop_.erase(loop_.begin() + d);
    if (d <= row_dims_) --row_dims_;
  }
}

int64_t KernelWriter::rows_per_item() const {
  return std::ranges::any_of(accesses_, &Access::sums_rows) ? kRowsPerSum : 1;
}

bool KernelWriter::moves_along_row(int access) const {
  const Sizes& strides = accesses_[access].strides;
  return std::any_of(strides.begin() + row_dims_, strides.end(),
                     [](const Expr& stride) { return stride != 0; });
}

bool KernelWriter::has_one_stride(int access) const {
  const Sizes& strides = accesses_[access].strides;
  for (size_t d = row_dims_ + 1; d < loop_.size(); ++d) {
    if (strides[d - 1] != strides[d] * loop_[d]) return false;
  }
  return true;
}

std::string KernelWriter::column_offset(int access, const std::string& j) const {
  const Sizes& strides = accesses_[access].strides;
  if (has_one_stride(access))
    return strides.back() == 1 ? j : fmt::format("({}) * ({})", j, strides.back().str());
  std::vector<std::string> terms;
  Expr inner = 1;
  for (auto d = std::ssize(loop_) - 1; d >= row_dims_; inner = inner * loop_[d--]) {
    if (strides[d] == 0) continue;
    terms.push_back(fmt::format("i64(u64({}) / ({}) % ({})) * ({})", j, inner.str(), loop_[d].str(),
                                strides[d].str()));
  }
  return fmt::format("{}", fmt::join(terms, " + "));
}

int KernelWriter::last_pass() const {
  return std::ranges::max(statements_, {}, &Statement::pass).pass;
}

KernelWriter::Pass KernelWriter::plan_pass(int index) const {
  Pass pass{index};
  std::vector<bool> wanted(statements_.size());
  for (auto s = std::ssize(statements_) - 1; s >= 0; --s) {
    const Statement& statement = statements_[s];
    const bool reduces = statement.reduction() != Reduction::kNone;
    if (statement.per_row || (reduces && statement.pass != index)) continue;
    if (!wanted[s] && (statement.pass != index || !(reduces || statement.store >= 0))) continue;
    pass.statements.insert(pass.statements.begin(), &statement);
    if (reduces) pass.reductions.push_back(&statement);
    if (!reduces && statement.pass == index && statement.store >= 0)
      pass.stores.insert(statement.store);
    for (const int source : statement.inner) {
      if (source >= 0) wanted[source] = true;
    }
    for (const int access : statement.loads) {
      if (access >= 0 && moves_along_row(access)) pass.loads.insert(access);
    }
  }
  return pass;
}

size_t KernelWriter::buffer_of(const Access& access) const {
  std::vector<ValueId> buffers = kernel_.reads;
  buffers.insert(buffers.end(), kernel_.writes.begin(), kernel_.writes.end());
  return std::ranges::find(buffers, access.value) - buffers.begin();
}

void KernelWriter::declare_pointers() {
  Expr inner_rows = 1;
  for (auto d = row_dims_ - 1; d >= 0; --d) {
    line("const i64 i{} = u64(row) / ({}){};", d, inner_rows.str(),
         d > 0 ? fmt::format(" % ({})", loop_[d].str()) : "");
    inner_rows = inner_rows * loop_[d];
  }
  for (size_t a = 0; a < accesses_.size(); ++a) {
    const auto& [value, strides, offset, sums_rows] = accesses_[a];
    std::string start =
        sums_rows ? fmt::format("row / {} * ({})", kRowsPerSum, columns().str()) : offset.str();
    for (ptrdiff_t d = 0; d < row_dims_; ++d) {
      if (strides[d] != 0) start += fmt::format(" + i{} * ({})", d, strides[d].str());
    }
    line("auto* const p{} = static_cast<{}*>(buffers[{}]) + ({});", a,
         c10::toString(graph_.values[value].dtype), buffer_of(accesses_[a]), start);
  }
}

void KernelWriter::write_row() {
  declare_pointers();
  // A load left in a loop that it does not vary with can keep that loop from being vectorised.
  for (int a = 0; a < std::ssize(accesses_); ++a) {
    if (!moves_along_row(a) && contains(kernel_.reads, accesses_[a].value))
      line("const auto x{0} = load(p{0}[0]);", a);
  }
  for (int index = 0; index <= last_pass(); ++index) {
    for (const Statement& statement : statements_) {
      if (statement.per_row && statement.pass == index)
        define(statement, expression(statement), true);
    }
    if (const Pass pass = plan_pass(index); !pass.statements.empty()) write_pass(pass);
  }
}

std::string KernelWriter::expression(const Statement& statement) const {
  std::string code = statement.node->scalarized->code;
  for (size_t i = 0; i < statement.loads.size(); ++i) {
    replace_all(code, fmt::format("${}$", i),
                statement.loads[i] < 0 ? fmt::format("v{}", statements_[statement.inner[i]].result)
                                       : fmt::format("x{}", statement.loads[i]));
  }
  return code;
}

std::string_view KernelWriter::type_of(const Statement& statement) const {
  return register_type(graph_.values[statement.result].dtype);
}

void KernelWriter::define(const Statement& statement, const std::string& code, bool store) {
  line("const {} v{} = {};", type_of(statement), statement.result, code);
  if (!store || statement.store < 0) return;
  if (accesses_[statement.store].sums_rows) {
    return line("store({0}, unless(row % {1} == 0, load({0})) + v{2});", element(statement.store),
                kRowsPerSum, statement.result);
  }
  const bool is_shared = statement.per_row || statement.reduction() != Reduction::kNone;
  line("{}store({}, v{});",
       is_shared && !row_stores_if_.empty() ? "if (" + row_stores_if_ + ") " : "",
       element(statement.store), statement.result);
}

void KernelWriter::finish_reduction(const Statement& statement, const std::string& total) {
  const bool is_mean = statement.reduction() == Reduction::kMean;
  define(statement,
         rounded_to(graph_.values[statement.result].dtype,
                    is_mean ? fmt::format("{} / ({})", total, columns().str()) : total),
         true);
}

// A store in the last pass may land on an element that only this iteration loads.
void KernelWriter::find_shareable_buffers() {
  for (const Statement& statement : statements_) {
    if (statement.store < 0 || statement.per_row || statement.reduction() != Reduction::kNone ||
        statement.pass != last_pass() || accesses_[statement.store].sums_rows)
      continue;
    const Value& written = graph_.values[statement.result];
    for (const ValueId id : kernel_.reads) {
      const Access in_step{id, accesses_[statement.store].strides, 0};
      const auto strays = [&](const Access& access) {
        return access.value == id && access != in_step;
      };
      if (graph_.values[id].dtype == written.dtype && graph_.values[id].layout == written.layout &&
          std::ranges::none_of(accesses_, strays)) {
        kernel_.may_share.emplace_back(statement.result, id);
      }
    }
  }
}

// Accesses that differ only in direction reach the same elements.
Expr KernelWriter::count_bytes() const {
  std::set<std::string> counted;
  Expr bytes;
  for (const auto& [value, strides, offset, sums_rows] : accesses_) {
    Expr lowest = offset;
    Expr elements = sums_rows ? graph_.values[value].layout.sizes[0] : 1;
    for (size_t d = 0; d < loop_.size(); ++d) {
      if (strides[d] != 0) elements = elements * loop_[d];
      if (strides[d].range().low < 0) lowest = lowest + (loop_[d] - 1) * strides[d];
    }
    if (counted.insert(fmt::format("{} {} {}", value, lowest.str(), elements.str())).second)
      bytes = bytes + elements * static_cast<int64_t>(at::elementSize(graph_.values[value].dtype));
  }
  return bytes;
}

Kernel KernelWriter::finish(const std::string& name, Expr items, Expr elements_per_item) {
  find_shareable_buffers();
  kernel_.name = name;
  kernel_.bytes = count_bytes();
  kernel_.source = "namespace kernels {\n" + kernel_.source + "}\n\n";
  kernel_.device = graph_.values[statements_[0].result].device;
  kernel_.items = std::move(items);
  kernel_.elements_per_item = std::move(elements_per_item);
  return std::move(kernel_);
}

}  // namespace switchyard::compile
