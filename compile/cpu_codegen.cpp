#include "compile/cpu_codegen.h"

#include <fmt/format.h>

#include <set>

#include "compile/formulas.h"

namespace switchyard::compile {
namespace {

// One way of walking through one buffer.
struct Access {
  ValueId value;
  Sizes strides;
  Expr offset;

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
};

struct ReductionCode {
  const char* op;
  const char* start;
};

ReductionCode code_of(Reduction reduction) {
  if (reduction == Reduction::kMax) return {"Max", "-__builtin_inf()"};
  if (reduction == Reduction::kMin) return {"Min", "__builtin_inf()"};
  return {"Sum", "0"};
}

class Generator {
 public:
  Generator(const Graph& graph, const Group& group, const std::vector<bool>& escapes)
      : graph_(graph) {
    for (const int n : group) add_statement(graph.nodes[n], escapes);
    const auto is_row_work = [](const Statement& s) {
      return s.per_row || s.reduction() != Reduction::kNone;
    };
    by_rows_ = loop_.back() != 1 && std::ranges::any_of(statements_, is_row_work);
    if (!by_rows_) {
      for (Statement& statement : statements_) statement.per_row = false;
    }
    merge_dims();
  }

  Kernel generate(const std::string& name, size_t num_symbols) {
    line("extern \"C\" void {}(void* const* buffers, const i64* symbols, i64 begin, i64 end) {{",
         name);
    for (size_t i = 0; i < num_symbols; ++i) line("const i64 s{0} = symbols[{0}];", i);
    // With a single dimension there are no rows to share out, so threads share the columns.
    const bool flat = !by_rows_ && loop_.size() == 1;
    if (!flat) open_row_loop();
    declare_pointers();
    // A load left in a loop that it does not vary with can keep that loop from being vectorised.
    load_operands(std::vector<bool>(statements_.size(), true), /*per_element=*/false);
    int passes = 0;
    for (const Statement& statement : statements_) passes = std::max(passes, statement.pass + 1);
    for (int pass = 0; pass < passes; ++pass) {
      for (const Statement& statement : statements_) {
        if (statement.per_row && statement.pass == pass) emit(statement, true);
      }
      emit_pass(pass, flat ? "begin" : "0", flat ? "end" : loop_.back().str());
    }
    if (!flat) line("}}");
    line("}}");
    find_shareable_buffers(passes - 1);
    kernel_.items = flat ? loop_[0] : product({loop_.begin(), loop_.end() - 1});
    kernel_.elements_per_item = flat ? 1 : loop_.back();
    return std::move(kernel_);
  }

 private:
  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    const std::string text = fmt::format(format, std::forward<Args>(args)...);
    depth_ -= text == "}";
    kernel_.source += std::string(2 * depth_, ' ') + text + "\n";
    depth_ += text.ends_with('{');
  }

  int add_access(Access access, std::vector<ValueId>& buffers) {
    if (std::ranges::count(buffers, access.value) == 0) buffers.push_back(access.value);
    const auto index = std::ranges::find(accesses_, access) - accesses_.begin();
    if (index == std::ssize(accesses_)) accesses_.push_back(std::move(access));
    return static_cast<int>(index);
  }

  void add_statement(const Node& node, const std::vector<bool>& escapes) {
    const Sizes loop = loop_of(node);
    if (loop_.empty() || loop.back() != 1) loop_ = loop;
    Statement statement{&node, node.outputs[0], loop.back() == 1};
    for (const View& operand : node.scalarized->operands) {
      const auto source = std::ranges::find(statements_, operand.value, &Statement::result);
      if (source == statements_.end()) {
        statement.inner.push_back(-1);
        statement.loads.push_back(add_access(
            {operand.value, loop_strides(node, operand), operand.layout.offset}, kernel_.reads));
      } else {
        statement.inner.push_back(static_cast<int>(source - statements_.begin()));
        statement.loads.push_back(-1);
        statement.pass =
            std::max(statement.pass, source->pass + (source->reduction() != Reduction::kNone));
      }
    }
    if (escapes[statement.result]) {
      statement.store =
          add_access({statement.result, result_strides(node, graph_), 0}, kernel_.writes);
    }
    statements_.push_back(std::move(statement));
  }

  // A store in the last pass may land on an element that only this iteration loads.
  void find_shareable_buffers(int last_pass) {
    for (const Statement& statement : statements_) {
      if (statement.store < 0 || statement.per_row || statement.reduction() != Reduction::kNone ||
          statement.pass != last_pass)
        continue;
      const Value& written = graph_.values[statement.result];
      for (const ValueId id : kernel_.reads) {
        const Access in_step{id, accesses_[statement.store].strides, 0};
        const auto strays = [&](const Access& access) {
          return access.value == id && access != in_step;
        };
        if (graph_.values[id].dtype == written.dtype &&
            graph_.values[id].layout == written.layout && std::ranges::none_of(accesses_, strays)) {
          kernel_.may_share.emplace_back(statement.result, id);
        }
      }
    }
  }

  // Joins neighbouring dimensions that every buffer walks through as one.
  void merge_dims() {
    for (auto d = std::ssize(loop_) - (by_rows_ ? 2 : 1); d > 0; --d) {
      const auto continues = [&](const Access& a) {
        return a.strides[d - 1] == a.strides[d] * loop_[d];
      };
      if (loop_[d] != 1 && loop_[d - 1] != 1 && !std::ranges::all_of(accesses_, continues))
        continue;
      const auto dropped = loop_[d] == 1 ? d : d - 1;
      for (Access& access : accesses_) access.strides.erase(access.strides.begin() + dropped);
      loop_[d - 1] = loop_[d - 1] * loop_[d];
      loop_.erase(loop_.begin() + d);
    }
  }

  void open_row_loop() {
    line("for (i64 row = begin; row < end; ++row) {{");
    Expr inner_rows = 1;
    for (auto d = std::ssize(loop_) - 2; d >= 0; --d) {
      line("const i64 i{} = u64(row) / ({}){};", d, inner_rows.str(),
           d > 0 ? fmt::format(" % ({})", loop_[d].str()) : "");
      inner_rows = inner_rows * loop_[d];
    }
  }

  void declare_pointers() {
    std::vector<ValueId> buffers = kernel_.reads;
    buffers.insert(buffers.end(), kernel_.writes.begin(), kernel_.writes.end());
    for (size_t a = 0; a < accesses_.size(); ++a) {
      const auto& [value, strides, offset] = accesses_[a];
      std::string start = offset.str();
      for (size_t d = 0; d + 1 < loop_.size(); ++d) {
        if (strides[d] != 0) start += fmt::format(" + i{} * ({})", d, strides[d].str());
      }
      line("auto* const p{} = static_cast<{}*>(buffers[{}]) + ({});", a,
           c10::toString(graph_.values[value].dtype),
           std::ranges::find(buffers, value) - buffers.begin(), start);
    }
  }

  std::string element(int access) const {
    const Expr& stride = accesses_[access].strides.back();
    if (stride == 0) return fmt::format("p{}[0]", access);
    return stride == 1 ? fmt::format("p{}[j]", access)
                       : fmt::format("p{}[j * ({})]", access, stride.str());
  }

  void load_operands(const std::vector<bool>& wanted, bool per_element) {
    std::set<int> loads;
    for (size_t s = 0; s < statements_.size(); ++s) {
      if (wanted[s]) loads.insert(statements_[s].loads.begin(), statements_[s].loads.end());
    }
    for (const int access : loads) {
      if (access < 0 || (accesses_[access].strides.back() != 0) != per_element) continue;
      line("const auto x{} = load({});", access, element(access));
    }
  }

  std::string expression(const Statement& statement) const {
    std::string code = statement.node->scalarized->code;
    for (size_t i = 0; i < statement.loads.size(); ++i) {
      replace_all(code, fmt::format("${}$", i),
                  statement.loads[i] < 0
                      ? fmt::format("v{}", statements_[statement.inner[i]].result)
                      : fmt::format("x{}", statement.loads[i]));
    }
    return code;
  }

  void define(const Statement& statement, const std::string& code, bool store) {
    line("const {} v{} = {};", register_type(graph_.values[statement.result].dtype),
         statement.result, code);
    if (store && statement.store >= 0)
      line("store({}, v{});", element(statement.store), statement.result);
  }

  void emit(const Statement& statement, bool store) {
    define(statement, expression(statement), store);
  }

  // Per-element values of earlier passes are computed again: that is cheaper than keeping them.
  void emit_pass(int pass, const std::string& begin, const std::string& end) {
    std::vector<const Statement*> reductions;
    std::vector<bool> wanted(statements_.size());
    for (auto s = std::ssize(statements_) - 1; s >= 0; --s) {
      const Statement& statement = statements_[s];
      const bool reduces = statement.reduction() != Reduction::kNone;
      if (statement.per_row || (reduces && statement.pass != pass))
        wanted[s] = false;
      else if (statement.pass == pass && (reduces || statement.store >= 0))
        wanted[s] = true;
      if (!wanted[s]) continue;
      if (reduces) reductions.push_back(&statement);
      for (const int source : statement.inner) {
        if (source >= 0) wanted[source] = true;
      }
    }
    if (std::ranges::count(wanted, true) == 0) return;

    for (const Statement* statement : reductions) {
      line("double total{} = {};", statement->result, code_of(statement->reduction()).start);
    }
    if (!reductions.empty()) {
      line("for (i64 block = 0; block < {}; block += kBlock) {{", end);
      line("const i64 stop = min(block + kBlock, i64({}));", end);
    }
    for (const Statement* statement : reductions) {
      line("{} terms{}[kBlock];", register_type(graph_.values[statement->result].dtype),
           statement->result);
    }
    line("#pragma omp simd");
    line("for (i64 j = {}; j < {}; ++j) {{", reductions.empty() ? begin : "block",
         reductions.empty() ? end : "stop");
    load_operands(wanted, /*per_element=*/true);
    for (size_t s = 0; s < statements_.size(); ++s) {
      const Statement& statement = statements_[s];
      if (!wanted[s]) continue;
      if (statement.reduction() == Reduction::kNone) {
        emit(statement, statement.pass == pass);
      } else {
        line("terms{}[j - block] = {};", statement.result, expression(statement));
      }
    }
    line("}}");
    if (!reductions.empty()) finish_reductions(reductions, end);
  }

  void finish_reductions(const std::vector<const Statement*>& reductions,
                         const std::string& columns) {
    for (const Statement* statement : reductions) {
      line("total{0} = fold<{1}>(total{0}, terms{0}, stop - block);", statement->result,
           code_of(statement->reduction()).op);
    }
    line("}}");
    for (const Statement* statement : reductions) {
      const at::ScalarType dtype = graph_.values[statement->result].dtype;
      std::string code = fmt::format("total{}", statement->result);
      if (statement->reduction() == Reduction::kMean) code += fmt::format(" / ({})", columns);
      define(*statement, rounded_to(dtype, code), true);
    }
  }

  const Graph& graph_;
  std::vector<Statement> statements_;
  std::vector<Access> accesses_;
  Sizes loop_;
  bool by_rows_ = false;
  Kernel kernel_;
  size_t depth_ = 0;
};

}  // namespace

Kernel generate_cpu_kernel(const std::string& name, const Graph& graph, const Group& group,
                           const std::vector<bool>& escapes, size_t num_symbols) {
  Kernel kernel = Generator(graph, group, escapes).generate(name, num_symbols);
  kernel.name = name;
  kernel.source = "namespace kernels {\n" + kernel.source + "}\n\n";
  return kernel;
}

}  // namespace switchyard::compile
