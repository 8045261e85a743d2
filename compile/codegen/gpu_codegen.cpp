// A thread works on packs of W neighbouring columns, so that its accesses are 16 bytes wide.
// Without reductions each pack has a thread of its own; with them, a run of threads shares a row.
// Sizes may be dynamic, so a kernel holds a second body with W = 1, for when packs would be
// misaligned.
#include <fmt/ranges.h>

#include <bit>

#include "compile/codegen/kernel_writer.h"
#include "compile/codegen/prelude.h"
#include "kernels/gpu/gpu.h"

namespace switchyard::compile {
namespace {

using kernels::kBlockThreads;

Expr ceil_div(const Expr& a, int64_t b) { return floordiv(a + (b - 1), b); }

class CudaWriter final : public KernelWriter {
 public:
  CudaWriter(const Graph& graph, const Group& group, const std::vector<bool>& escapes)
      : KernelWriter(graph, group, escapes), width_(choose_width()), lanes_(choose_lanes()) {
    row_stores_if_ = lanes_ == 0 ? "j == 0" : "live && lane == 0";
  }

  Kernel write(const std::string& name, size_t num_symbols) {
    const std::string arguments = fmt::format(
        "Arguments<{}, {}>", kernel_.reads.size() + kernel_.writes.size(), num_symbols + 1);
    const auto unpack = [&] {
      line("const auto& buffers = given.buffers;");
      for (size_t i = 0; i < num_symbols; ++i) line("const i64 s{0} = given.symbols[{0}];", i);
    };
    line("template <int W>");
    line("INLINE void {}_by(const {}& given) {{", name, arguments);
    unpack();
    line("const i64 rows = {}, columns = {};", rows().str(), columns().str());
    lanes_ == 0 ? write_thread_per_pack() : write_lanes_per_row();
    line("}}");
    line("KERNEL {}(const {} given) {{", name, arguments);
    unpack();
    if (width_ > 1) line("if ({}) return {}_by<{}>(given);", packs_fit(), name, width_);
    line("{}_by<1>(given);", name);
    line("}}");
    return finish(
        name,
        lanes_ == 0
            ? ceil_div(rows() * max(ceil_div(columns(), width_), by_rows_ ? 1 : 0), kBlockThreads)
            : ceil_div(rows(), kBlockThreads / lanes_ * rows_per_item()),
        1);
  }

 private:
  bool is_packed(int access) const { return accesses_[access].strides.back() == 1; }

  // What a pack's width has to divide.
  Sizes steps() const {
    Sizes all{loop_.back()};
    for (const auto& [value, strides, offset, sums_rows] : accesses_) {
      if (strides.back() != 1) continue;
      all.push_back(offset);
      all.insert(all.end(), strides.begin(), strides.end() - 1);
    }
    return all;
  }

  int64_t choose_width() const {
    int64_t width = 4;
    for (const Access& access : accesses_) {
      if (access.strides.back() == 1 && at::elementSize(graph_.values[access.value].dtype) == 2)
        width = 8;
    }
    for (const Expr& step : steps()) width = std::gcd(width, step.as_constant().value_or(0));
    return width;
  }

  // 0 without reductions. Two packs each keep enough loads in flight, at half the shuffles.
  int64_t choose_lanes() const {
    constexpr int64_t kLikelyColumns = 2048;
    const auto reduces = [](const Statement& s) { return s.reduction() != Reduction::kNone; };
    if (std::ranges::none_of(statements_, reduces) && rows_per_item() == 1) return 0;
    const int64_t packs = columns().as_constant().value_or(kLikelyColumns) / width_;
    return std::min<int64_t>(std::bit_floor<uint64_t>(packs > 8 ? packs / 2 : packs),
                             kBlockThreads);
  }

  std::string packs_fit() const {
    std::set<std::string> pointers;
    for (const Access& access : accesses_) {
      if (access.strides.back() == 1)
        pointers.insert(fmt::format("buffers[{}]", buffer_of(access)));
    }
    std::set<std::string> tests{fmt::format("aligned({})", fmt::join(pointers, ", "))};
    for (const Expr& step : steps()) {
      if (!step.as_constant()) tests.insert(fmt::format("({}) % {} == 0", step.str(), width_));
    }
    return fmt::format("{}", fmt::join(tests, " && "));
  }

  // A row without columns still has a thread, if there is work per row.
  void write_thread_per_pack() {
    line("const u64 packs = max(columns / W, {});", by_rows_ ? 1 : 0);
    line("for (u64 item = thread_index(); item < rows * packs; item += thread_count()) {{");
    line("const i64 row = {}, j = (item - row * packs) * W;",
         row_dims_ == 0 ? "0" : "item / packs");
    write_row();
    line("}}");
  }

  // Threads past the last row stay, since the whole block takes part in a reduction.
  void write_lanes_per_row() {
    line("const int lane = threadIdx.x % {};", lanes_);
    line("const i64 first_row = thread_index() / {} * {};", lanes_, rows_per_item());
    // Sums over rows stay in registers until their run ends.
    for (size_t a = 0; a < accesses_.size(); ++a) {
      if (accesses_[a].sums_rows) line("Pack<Float, W> sums{}[{}] = {{}};", a, packs_per_lane());
    }
    line("#pragma unroll 1");
    line("for (int turn = 0; turn < {}; ++turn) {{", rows_per_item());
    line("const bool live = first_row + turn < rows;");
    line("const i64 row = live ? first_row + turn : 0;");
    write_row();
    line("}}");
  }

  std::string packs_per_lane() const {
    return fmt::format("(({0}) + {1} * W - 1) / ({1} * W)", columns().str(), lanes_);
  }

  std::string element(int access) const override {
    if (!moves_along_row(access)) return fmt::format("p{}[0]", access);
    return is_packed(access) ? fmt::format("pack{}.at[k]", access)
                             : fmt::format("p{}[{}]", access, column_offset(access, "j + k"));
  }

  void write_pass(const Pass& pass) override {
    for (const Statement* s : pass.reductions)
      line("{} total{} = {};", type_of(*s), s->result, s->fold_start());
    if (lanes_ == 0) {
      line("if (j < columns) {{");
    } else if (std::ranges::any_of(pass.stores, [&](int a) { return accesses_[a].sums_rows; })) {
      line("#pragma unroll");
      line("for (int n = 0; n < {}; ++n) {{", packs_per_lane());
      line("const i64 j = (n * {} + lane) * W;", lanes_);
      line("if (!live || j >= columns) continue;");
    } else {
      line("for (i64 j = lane * W; live && j < columns; j += {} * W) {{", lanes_);
    }
    write_pack(pass);
    line("}}");
    for (const Statement* s : pass.reductions)
      finish_reduction(*s, fmt::format("across<{}>(total{}, {}())", lanes_, s->result, s->fold()));
  }

  void write_pack(const Pass& pass) {
    std::set<int> stores = pass.stores;
    std::erase_if(stores, [&](int a) { return !is_packed(a); });
    for (const int a : pass.loads) {
      if (is_packed(a)) line("const auto pack{0} = read<W>(p{0} + {1});", a, column_offset(a, "j"));
    }
    for (const int a : stores) {
      accesses_[a].sums_rows
          ? line("auto& pack{0} = sums{0}[n];", a)
          : line("Pack<{}, W> pack{};", c10::toString(graph_.values[accesses_[a].value].dtype), a);
    }
    line("#pragma unroll");
    line("for (int k = 0; k < W; ++k) {{");
    for (const int a : pass.loads) line("const auto x{} = load({});", a, element(a));
    for (const Statement* s : pass.statements) {
      if (s->reduction() == Reduction::kNone) {
        define(*s, expression(*s), s->pass == pass.index);
      } else {
        line("total{0} = {1}()(total{0}, {2});", s->result, s->fold(), expression(*s));
      }
    }
    line("}}");
    for (const int a : stores) {
      if (accesses_[a].sums_rows) line("if (turn == {} || row == rows - 1)", kRowsPerSum - 1);
      line("write<W>(p{0} + {1}, pack{0});", a, column_offset(a, "j"));
    }
  }

  int64_t width_;
  int64_t lanes_;
};

}  // namespace

Kernel generate_cuda_kernel(const std::string& name, const Graph& graph, const Group& group,
                            const std::vector<bool>& escapes, size_t num_symbols) {
  return CudaWriter(graph, group, escapes).write(name, num_symbols);
}

std::vector<Launcher> build_cuda_kernels(std::span<const Kernel* const> all) {
  std::string source = cuda_prelude();
  for (const Kernel* kernel : all) source += kernel->source;
  const kernels::GpuModule module = kernels::find_gpu(all[0]->device)->load(source);
  std::vector<Launcher> launchers;
  for (const Kernel* kernel : all) {
    launchers.emplace_back([kernel, function = module(kernel->name)](std::span<void* const> buffers,
                                                                     Bindings symbols) {
      c10::SmallVector<int64_t, 32> words;  // The kernel's Arguments.
      for (void* buffer : buffers) words.push_back(reinterpret_cast<intptr_t>(buffer));
      words.append(symbols.begin(), symbols.end());
      words.push_back(0);  // An array cannot be empty.
      void* arguments = words.data();
      if (const int64_t blocks = kernel->items.eval(symbols); blocks > 0)
        function(blocks, &arguments);
    });
  }
  return launchers;
}

}  // namespace switchyard::compile
