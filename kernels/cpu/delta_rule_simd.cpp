// The delta rule on a CPU, in the notation of kernels/recurrent/delta_rule_parts.h. A thread takes
// one group of heads through one document, so the states and a chunk's matrices stay in its cache.
#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd_rows.h"
#include "kernels/cpu/threads.h"
#include "kernels/recurrent/delta_rule_parts.h"

namespace switchyard::kernels::delta_rule {
namespace {

// A smaller decay counts as none at all, since subnormal numbers would slow the matmuls.
constexpr float kNegligible = 1e-18F;

// A view of dense float32 rows.
struct Rows {
  float* operator[](int64_t row) const { return data + row * width; }
  Rows part(int64_t first, int64_t rows) const { return {(*this)[first], rows, width}; }
  simd::StridedRows strided() const { return {data, width, count, width}; }
  int64_t size() const { return count * width; }

  float* data = nullptr;
  int64_t count = 0;
  int64_t width = 0;
};

// Memory for rows, which it keeps from one chunk to the next.
class Room {
 public:
  Rows operator()(int64_t count, int64_t width) {
    if (!memory_.defined() || memory_.numel() < count * width)
      memory_ = at::empty({count * width}, at::kFloat);
    return {memory_.data_ptr<float>(), count, width};
  }

 private:
  Tensor memory_;
};

struct Factor {
  Factor(const Rows& x) : rows(x) {}  // NOLINT(google-explicit-constructor)

  int64_t height() const { return is_transposed ? rows.width : rows.count; }
  int64_t width() const { return is_transposed ? rows.count : rows.width; }

  Rows rows;
  bool is_transposed = false;
};

Factor transposed(Factor x) {
  x.is_transposed = true;
  return x;
}

// Matmuls that sum in float32, from operands that it may round to bfloat16.
class Matmul {
 public:
  explicit Matmul(bool rounds) : rounds_(rounds) {}

  void add(const Rows& c, const Factor& a, const Factor& b) { run(c, a, b, /*adds=*/true); }
  Rows into(const Rows& c, const Factor& a, const Factor& b) {
    run(c, a, b, /*adds=*/false);
    return c;
  }
  Rows into(Room& room, const Factor& a, const Factor& b) {
    return into(room(a.height(), b.width()), a, b);
  }

 private:
  simd::Matrix operand(const Factor& x, Room& room) const {
    simd::Matrix matrix(x.rows.data, x.rows.width, 1);
    if (rounds_) {
      auto* rounded = reinterpret_cast<simd::BFloat16*>(room(1, (x.rows.size() + 1) / 2).data);
      simd::round_into(rounded, x.rows.data, x.rows.size());
      matrix = {rounded, x.rows.width, 1};
    }
    return x.is_transposed ? matrix.t() : matrix;
  }

  void run(const Rows& c, const Factor& a, const Factor& b, bool adds) {
    simd::multiply({operand(a, a_room_),
                    operand(b, b_room_),
                    {c.data, c.width, 1},
                    c.count,
                    c.width,
                    a.width(),
                    adds});
  }

  bool rounds_;
  Room a_room_, b_room_;
};

void scale_into(float* y, float factor, const float* x, int64_t count) {
  simd::mix_rows({x, 0, 1, count}, &factor, y);
}

float dot_of(const float* a, const float* b, int64_t count) {
  float sum = 0;
  simd::dot_rows({a, 0, 1, count}, b, 1, &sum);
  return sum;
}

// A tensor of [B, S, heads, width] in float32 or bfloat16.
class Heads {
 public:
  explicit Heads(const Tensor& x) : x_(x.stride(3) == 1 ? x : x.contiguous()) {}

  void read(int64_t row, int64_t first, int64_t head, const Rows& to) const {
    prefetch(row, first, head, to.count);
    for (int64_t i = 0; i < to.count; ++i) {
      if (x_.scalar_type() == at::kFloat) {
        std::copy_n(find<float>(row, first + i, head), to.width, to[i]);
      } else {
        std::fill_n(to[i], to.width, 0.0F);
        simd::add_into(to[i], find<simd::BFloat16>(row, first + i, head), to.width);
      }
    }
  }

  void write(int64_t row, int64_t first, int64_t head, const Rows& from) const {
    for (int64_t i = 0; i < from.count; ++i) {
      if (x_.scalar_type() == at::kFloat) {
        std::copy_n(from[i], from.width, find<float>(row, first + i, head));
      } else {
        simd::round_into(find<simd::BFloat16>(row, first + i, head), from[i], from.width);
      }
    }
  }

 private:
  // A head's rows lie a page or more apart, where the processor does not look ahead.
  void prefetch(int64_t row, int64_t first, int64_t head, int64_t count) const {
    constexpr int64_t kLine = 64;
    const int64_t size = x_.element_size();
    const int64_t bytes = x_.size(3) * size;
    for (int64_t i = 0; i < count; ++i) {
      const std::byte* start = find<std::byte>(row * size, (first + i) * size, head * size);
      for (int64_t offset = 0; offset < bytes; offset += kLine) __builtin_prefetch(start + offset);
    }
  }

  template <typename Element>
  Element* find(int64_t row, int64_t position, int64_t head) const {
    return static_cast<Element*>(data_) + row * strides_[0] + position * strides_[1] +
           head * strides_[2];
  }

  Tensor x_;
  void* data_ = x_.data_ptr();
  at::IntArrayRef strides_ = x_.strides();
};

// One group of heads in one document.
struct Task {
  int64_t row;
  int64_t first;
  int64_t end;
  int64_t group;
  bool resumes;  // From the state that was given.
};

struct Problem {
  explicit Problem(const DeltaRuleInput& in)
      : q(in.q_BSGd),
        k(in.k_BSGd),
        v(in.v_BSHe),
        log_decay(in.log_decay_BSH.accessor<float, 3>()),
        beta(in.beta_BSH.accessor<float, 3>()),
        given_BHde(in.state_BHde.defined() ? in.state_BHde.contiguous() : Tensor()),
        length(in.v_BSHe.size(1)),
        heads(in.v_BSHe.size(2)),
        per_group(heads / in.q_BSGd.size(2)),
        key_dim(in.q_BSGd.size(3)),
        value_dim(in.v_BSHe.size(3)),
        rounds_operands(in.v_BSHe.scalar_type() == at::kBFloat16 && simd::multiplies_bfloat16()) {
    const Tensor positions_BS = in.positions_BS.defined() ? in.positions_BS.contiguous() : Tensor();
    const auto starts_at = [&](int64_t row, int64_t position) {
      return positions_BS.defined() &&
             positions_BS.const_data_ptr<int64_t>()[row * length + position] == 0;
    };
    for (int64_t row = 0; row < in.v_BSHe.size(0); ++row) {
      for (int64_t first = 0, end = 1; end <= length; ++end) {
        if (end < length && !starts_at(row, end)) continue;
        for (int64_t group = 0; group < heads / per_group; ++group)
          tasks.push_back({row, first, end, group, given_BHde.defined() && !starts_at(row, first)});
        first = end;
      }
    }
  }

  // The states of a task's heads, one after another, in a contiguous tensor of all states.
  Rows states_in(const Tensor& all_BHde, const Task& task) const {
    const Rows all{all_BHde.data_ptr<float>(), 0, value_dim};
    return all.part((task.row * heads + task.group * per_group) * key_dim, per_group * key_dim);
  }

  void start(const Task& task, const Rows& states) const {
    if (task.resumes) {
      std::copy_n(states_in(given_BHde, task).data, states.size(), states.data);
    } else {
      std::fill_n(states.data, states.size(), 0.0F);
    }
  }

  Heads q, k, v;
  at::TensorAccessor<float, 3> log_decay, beta;
  Tensor given_BHde;
  int64_t length, heads, per_group, key_dim, value_dim;
  bool rounds_operands;
  std::vector<Task> tasks;
};

// The forward pass of one chunk: load(), and then for each head solve() and what follows from it.
struct Chunk {
  Chunk(const Problem& problem, const Task& own)
      : p(problem), task(own), matmul(p.rounds_operands) {}

  void load(int64_t position) {
    first = position;
    n = std::min(kChunk, task.end - first);
    kq = kq_room(2 * n, p.key_dim);
    k = kq.part(0, n);
    q = kq.part(n, n);
    p.k.read(task.row, first, task.group, k);
    p.q.read(task.row, first, task.group, q);
    dots = matmul.into(dots_room, kq, transposed(k));
  }

  // With `reads_queries`, Q Z follows K Z in `read`.
  void solve(int64_t in_group, const Rows& state, bool reads_queries) {
    head = task.group * p.per_group + in_group;
    find_decays();
    read = read_room(reads_queries ? 2 * n : n, p.value_dim);
    if (n == 1) {  // While decoding, packing the state for a matmul would cost more than it saves.
      for (int64_t i = 0; i < read.count; ++i) simd::mix_rows(state.strided(), kq[i], read[i]);
    } else {
      matmul.into(read, kq.part(0, read.count), state);
    }
    errors = errors_room(n, p.value_dim);
    written = written_room(n, p.value_dim);
    p.v.read(task.row, first, head, errors);
    std::array<float, kChunk> weights{};
    for (int64_t i = 0; i < n; ++i) {
      simd::add_scaled(errors[i], read[i], -decay[i], errors[i], p.value_dim);
      std::copy_n(errors[i], p.value_dim, written[i]);
      for (int64_t j = 0; j < i; ++j) weights[j] = -beta[i] * between[i][j] * dots[i][j];
      weights[i] = beta[i];
      simd::mix_rows(written.part(0, i + 1).strided(), weights.data(), written[i]);
    }
  }

  void find_decays() {
    between = between_room(n, n);
    const auto flushed = [](float x) { return x < kNegligible ? 0.0F : x; };
    for (int64_t i = 0; i < n; ++i) {
      beta[i] = p.beta[task.row][first + i][head];
      const float step = flushed(std::exp(p.log_decay[task.row][first + i][head]));
      decay[i] = flushed(i == 0 ? step : decay[i - 1] * step);
      for (int64_t j = 0; j < i; ++j) between[i][j] = flushed(between[i - 1][j] * step);
      between[i][i] = 1;
      std::fill(between[i] + i + 1, between[i] + n, 0.0F);
    }
  }

  Rows scores() {
    const Rows m = scores_room(n, n);
    std::transform(between.data, between[n], dots[n], m.data, std::multiplies());
    return m;
  }

  Rows results() {
    const Rows y = read.part(n, n);
    for (int64_t i = 0; i < n; ++i) scale_into(y[i], decay[i], y[i], y.width);
    matmul.add(y, scores(), written);
    return y;
  }

  // It may overwrite `state`, and leaves U scaled by D_last.
  void advance(const Rows& state, const Rows& next) {
    scale_into(next.data, decay[n - 1], state.data, state.size());
    for (int64_t i = 0; i < n; ++i)
      scale_into(written[i], between[n - 1][i], written[i], written.width);
    matmul.add(next, transposed(k), written);
  }

  const Problem& p;
  const Task& task;
  Matmul matmul;
  int64_t first = 0;
  int64_t n = 0;
  int64_t head = 0;
  Rows kq, k, q;  // The keys, followed by the queries.
  Rows dots;      // Of all those with the keys.
  std::array<float, kChunk> beta{}, decay{};
  Rows between, read, errors, written;  // D, K Z, V - g K Z, and U.
  Room kq_room, dots_room, between_room, scores_room, read_room, errors_room, written_room;
};

// The backward pass of a chunk.
class ChunkGradient {
 public:
  ChunkGradient(Chunk& chunk, const Heads& dy, const Gradients& out)
      : c_(chunk), dy_(dy), out_(out) {}

  // The states are those of the group's heads. `d_states` goes from after the chunk to before it.
  void run(const Rows& states, const Rows& d_states) {
    const int64_t key_dim = c_.p.key_dim;
    d_kq_ = d_kq_room_(2 * c_.n, key_dim);
    d_dots_ = d_dots_room_(2 * c_.n, c_.n);
    for (const Rows& sums : {d_kq_, d_dots_}) std::fill_n(sums.data, sums.size(), 0.0F);
    for (int64_t h = 0; h < c_.p.per_group; ++h) {
      const Rows state = states.part(h * key_dim, key_dim);
      c_.solve(h, state, /*reads_queries=*/false);
      add_head(state, d_states.part(h * key_dim, key_dim));
    }
    c_.matmul.add(d_kq_, d_dots_, c_.k);
    c_.matmul.add(d_kq_.part(0, c_.n), transposed(d_dots_), c_.kq);
    Heads(out_.k_BSGd).write(c_.task.row, c_.first, c_.task.group, d_kq_.part(0, c_.n));
    Heads(out_.q_BSGd).write(c_.task.row, c_.first, c_.task.group, d_kq_.part(c_.n, c_.n));
  }

 private:
  void add_head(const Rows& state, const Rows& d_state) {
    const int64_t n = c_.n;
    const Rows both = both_room_(2 * n, c_.p.value_dim);  // Those of the values, and of Y.
    d_log_decay_.fill(0);
    through_writing(state, d_state, both.part(0, n));
    through_solving(both.part(0, n), both.part(n, n));
    through_pairs(c_.matmul.into(pairs_room_, both, transposed(c_.written)));
    through_reading(state, d_state, both);
    auto d_log_decay = out_.log_decay_BSH.accessor<float, 3>()[c_.task.row];
    auto d_beta = out_.beta_BSH.accessor<float, 3>()[c_.task.row];
    for (int64_t i = 0; i < n; ++i) {
      d_log_decay[c_.first + i][c_.head] = d_log_decay_[i];
      d_beta[c_.first + i][c_.head] = d_beta_[i];
    }
  }

  // A position's decay scales every path that starts before it and ends at it or later.
  void through_writing(const Rows& state, const Rows& d_state, const Rows& d_written) {
    const Rows dk = c_.matmul.into(keys_room_, c_.written, transposed(d_state));
    c_.matmul.into(d_written, c_.k, d_state);
    float crossing = c_.decay[c_.n - 1] * dot_of(state.data, d_state.data, state.size());
    for (int64_t i = 0; i < c_.n; ++i) {
      const float remaining = c_.between[c_.n - 1][i];
      d_log_decay_[i] += crossing;
      crossing += remaining * dot_of(dk[i], c_.k[i], dk.width);
      simd::add_scaled(d_kq_[i], dk[i], remaining, d_kq_[i], dk.width);
      scale_into(d_written[i], remaining, d_written[i], d_written.width);
    }
  }

  // `d_written` becomes the gradient of beta (V - g K Z).
  void through_solving(const Rows& d_written, const Rows& dy) {
    dy_.read(c_.task.row, c_.first, c_.head, dy);
    c_.matmul.add(d_written, transposed(c_.scores()), dy);
    std::array<float, kChunk> weights{1};
    for (int64_t j = c_.n - 1; j >= 0; --j) {
      for (int64_t i = j + 1; i < c_.n; ++i)
        weights[i - j] = -c_.beta[i] * c_.between[i][j] * c_.dots[i][j];
      simd::mix_rows(d_written.part(j, c_.n - j).strided(), weights.data(), d_written[j]);
      d_beta_[j] = dot_of(d_written[j], c_.errors[j], dy.width);
    }
  }

  // `pairs` holds the gradient of -A, and then that of M.
  void through_pairs(const Rows& pairs) {
    const int64_t n = c_.n;
    std::array<float, kChunk> ending_later{};  // By where the paths start.
    for (int64_t i = n - 1; i >= 0; --i) {
      float of_beta = 0;
      float crossing = 0;
      for (int64_t j = 0; j < i; ++j) {
        const float d_keys = -pairs[i][j] * c_.between[i][j];
        const float d_queries = pairs[n + i][j] * c_.between[i][j];
        d_dots_[i][j] += d_keys * c_.beta[i];
        d_dots_[n + i][j] += d_queries;
        of_beta += d_keys * c_.dots[i][j];
        ending_later[j] += d_keys * c_.beta[i] * c_.dots[i][j] + d_queries * c_.dots[n + i][j];
        crossing += ending_later[j];
      }
      d_dots_[n + i][i] += pairs[n + i][i];
      d_beta_[i] += of_beta;
      d_log_decay_[i] += crossing;
    }
  }

  void through_reading(const Rows& state, const Rows& d_state, const Rows& both) {
    const int64_t n = c_.n;
    for (int64_t i = 0; i < n; ++i) scale_into(both[i], c_.beta[i], both[i], both.width);
    Heads(out_.v_BSHe).write(c_.task.row, c_.first, c_.head, both.part(0, n));
    for (int64_t i = 0; i < n; ++i) {
      scale_into(both[i], -c_.decay[i], both[i], both.width);
      scale_into(both[n + i], c_.decay[i], both[n + i], both.width);
    }
    const Rows d_kq = c_.matmul.into(keys_room_, both, transposed(state));
    simd::add_into(d_kq_.data, d_kq.data, d_kq.size());
    float crossing = 0;
    for (int64_t i = n - 1; i >= 0; --i) {
      crossing += dot_of(d_kq[i], c_.k[i], d_kq.width) + dot_of(d_kq[n + i], c_.q[i], d_kq.width);
      d_log_decay_[i] += crossing;
    }
    scale_into(d_state.data, c_.decay[n - 1], d_state.data, d_state.size());
    c_.matmul.add(d_state, transposed(c_.kq), both);
  }

  Chunk& c_;
  const Heads& dy_;
  const Gradients& out_;
  Rows d_kq_, d_dots_;  // Summed over the group's heads.
  std::array<float, kChunk> d_log_decay_{}, d_beta_{};
  Room d_kq_room_, d_dots_room_, both_room_, pairs_room_, keys_room_;
};

}  // namespace

void run_with_simd(const DeltaRuleInput& in, const DeltaRuleOutput& out) {
  const Problem p(in);
  const Heads y(out.y_BSHe);
  share_out(std::ssize(p.tasks), [&](int64_t index, int64_t /*next*/) {
    const Task& task = p.tasks[index];
    Room room;
    const Rows states = task.end == p.length ? p.states_in(out.state_BHde, task)
                                             : room(p.per_group * p.key_dim, p.value_dim);
    p.start(task, states);
    Chunk chunk(p, task);
    for (int64_t first = task.first; first < task.end; first += kChunk) {
      chunk.load(first);
      for (int64_t h = 0; h < p.per_group; ++h) {
        const Rows state = states.part(h * p.key_dim, p.key_dim);
        chunk.solve(h, state, /*reads_queries=*/true);
        y.write(task.row, first, chunk.head, chunk.results());
        chunk.advance(state, state);
      }
    }
  });
}

// A first sweep finds the state before each chunk.
void differentiate_with_simd(const DeltaRuleInput& in, const Tensor& dy_BSHe,
                             const Gradients& out) {
  const Problem p(in);
  const Heads dy(dy_BSHe);
  share_out(std::ssize(p.tasks), [&](int64_t index, int64_t /*next*/) {
    const Task& task = p.tasks[index];
    const int64_t chunks = at::divup(task.end - task.first, kChunk);
    const int64_t rows = p.per_group * p.key_dim;
    Room room;
    const Rows states = room((chunks + 1) * rows, p.value_dim);
    p.start(task, states.part(0, rows));
    Chunk chunk(p, task);
    for (int64_t c = 0; c + 1 < chunks; ++c) {
      chunk.load(task.first + c * kChunk);
      for (int64_t h = 0; h < p.per_group; ++h) {
        const Rows state = states.part(c * rows + h * p.key_dim, p.key_dim);
        chunk.solve(h, state, /*reads_queries=*/false);
        chunk.advance(state, state.part(rows, p.key_dim));
      }
    }
    const Rows d_states = states.part(chunks * rows, rows);
    std::fill_n(d_states.data, d_states.size(), 0.0F);
    ChunkGradient gradient(chunk, dy, out);
    for (int64_t c = chunks - 1; c >= 0; --c) {
      chunk.load(task.first + c * kChunk);
      gradient.run(states.part(c * rows, rows), d_states);
    }
  });
}

}  // namespace switchyard::kernels::delta_rule
