#include <ATen/Parallel.h>

#include "compile/codegen/kernel_cache.h"
#include "compile/codegen/kernel_writer.h"
#include "compile/codegen/prelude.h"

namespace switchyard::compile {
namespace {

constexpr int64_t kElementsPerThread = 1 << 14;

// Does the work items from `begin` up to `end`.
using CpuFunction = void (*)(void* const* buffers, const int64_t* symbols, int64_t begin,
                             int64_t end);

class CpuWriter final : public KernelWriter {
 public:
  CpuWriter(const Graph& graph, const Group& group, const std::vector<bool>& escapes)
      : KernelWriter(graph, group, escapes), flat_(!by_rows_ && loop_.size() == 1) {}

  Kernel write(const std::string& name, size_t num_symbols) {
    line("extern \"C\" void {}(void* const* buffers, const i64* symbols, i64 begin, i64 end) {{",
         name);
    for (size_t i = 0; i < num_symbols; ++i) line("const i64 s{0} = symbols[{0}];", i);
    const int64_t run = rows_per_item();
    if (!flat_) {
      line("for (i64 row = begin * {0}; row < min(end * {0}, i64({1})); ++row) {{", run,
           rows().str());
    }
    write_row();
    if (!flat_) line("}}");
    line("}}");
    return flat_ ? finish(name, columns(), 1)
                 : finish(name, floordiv(rows() + (run - 1), run), columns() * run);
  }

 private:
  std::string element(int access) const override {
    if (!moves_along_row(access)) return fmt::format("p{}[0]", access);
    if (!in_segments_) return fmt::format("p{}[{}]", access, column_offset(access, "j"));
    return fmt::format("p{}[{} + j * ({})]", access, column_offset(access, "segment"),
                       accesses_[access].strides.back().str());
  }

  // Where an access jumps within a row, the columns are taken in segments between the jumps, so
  // that the innermost loop can still be vectorised.
  void write_pass(const Pass& pass) override {
    const auto is_even = [this](int access) { return has_one_stride(access); };
    in_segments_ =
        !std::ranges::all_of(pass.loads, is_even) || !std::ranges::all_of(pass.stores, is_even);
    const std::string end = flat_ ? "end" : (in_segments_ ? loop_.back() : columns()).str();
    for (const Statement* s : pass.reductions)
      line("double total{} = {};", s->result, s->fold_start());
    if (in_segments_)
      line("for (i64 segment = 0; segment < {}; segment += {}) {{", columns().str(), end);
    pass.reductions.empty() ? write_loop(pass, flat_ ? "begin" : "0", end)
                            : write_blocks(pass, end);
    if (in_segments_) line("}}");
    for (const Statement* s : pass.reductions)
      finish_reduction(*s, fmt::format("total{}", s->result));
  }

  void write_blocks(const Pass& pass, const std::string& end) {
    line("for (i64 block = 0; block < {}; block += kBlock) {{", end);
    line("const i64 stop = min(block + kBlock, i64({}));", end);
    for (const Statement* s : pass.reductions) line("{} terms{}[kBlock];", type_of(*s), s->result);
    write_loop(pass, "block", "stop");
    for (const Statement* s : pass.reductions)
      line("total{0} = fold<{1}>(total{0}, terms{0}, stop - block);", s->result, s->fold());
    line("}}");
  }

  void write_loop(const Pass& pass, const std::string& begin, const std::string& end) {
    line("#pragma omp simd");
    line("for (i64 j = {}; j < {}; ++j) {{", begin, end);
    for (const int access : pass.loads) line("const auto x{} = load({});", access, element(access));
    for (const Statement* s : pass.statements) {
      if (s->reduction() == Reduction::kNone) {
        define(*s, expression(*s), s->pass == pass.index);
      } else {
        line("terms{}[j - block] = {};", s->result, expression(*s));
      }
    }
    line("}}");
  }

  // With a single dimension there are no rows to share out, so threads share the columns.
  bool flat_;
  bool in_segments_ = false;  // Of the pass that is being written.
};

}  // namespace

Kernel generate_cpu_kernel(const std::string& name, const Graph& graph, const Group& group,
                           const std::vector<bool>& escapes, size_t num_symbols) {
  return CpuWriter(graph, group, escapes).write(name, num_symbols);
}

std::vector<Launcher> build_cpu_kernels(std::span<const Kernel* const> kernels) {
  std::string source = cpu_prelude();
  for (const Kernel* kernel : kernels) source += kernel->source;
  const KernelLibrary library(source);
  std::vector<Launcher> launchers;
  for (const Kernel* kernel : kernels) {
    const auto function = reinterpret_cast<CpuFunction>(library.find(kernel->name));
    launchers.emplace_back(
        [library, kernel, function](std::span<void* const> buffers, Bindings symbols) {
          const int64_t grain =
              kElementsPerThread / std::max<int64_t>(kernel->elements_per_item.eval(symbols), 1);
          at::parallel_for(0, kernel->items.eval(symbols), grain, [&](int64_t begin, int64_t end) {
            function(buffers.data(), symbols.data(), begin, end);
          });
        });
  }
  return launchers;
}

}  // namespace switchyard::compile
