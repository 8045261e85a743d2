// A small module system that a tracer can see into. LibTorch's has no hooks, and keeps its settings
// in plain members, which only running the code can find.
#pragma once

#include <ATen/ATen.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "nn/listener.h"

namespace switchyard::nn {

using at::Tensor;

// How a parameter is split between ranks. Layers declare it and parallel/ acts on it.
enum class Sharding : uint8_t {
  kReplicated,
  kByExpert,  // Dimension 0 counts experts.
  kByOutput,  // Tensor parallelism splits dimension 0,
  kByInput,   // or dimension 1.
};

// A slot that holds a weight. Tracing and the quantiser put other tensors into it for a while.
class Parameter {
 public:
  Parameter(std::string name, Tensor value, Sharding sharding)
      : name_(std::move(name)), value_(std::move(value)), sharding_(sharding) {}

  const Tensor& operator*() const { return value_; }
  const Tensor* operator->() const { return &value_; }
  Tensor bind(Tensor value) { return std::exchange(value_, std::move(value)); }

  const std::string& name() const { return name_; }
  Sharding sharding() const { return sharding_; }

  // Narrows the weight to one of `parts` runs along split_dim(), which differ by at most one index.
  void keep_part(int64_t part, int64_t parts);
  int64_t split_dim() const { return sharding_ == Sharding::kByInput ? 1 : 0; }
  int64_t first_index() const { return first_index_; }
  std::vector<int64_t> whole_sizes() const;

  // For a weight that mixed precision must not round.
  void keep_float32() { is_always_float32_ = true; }
  bool is_always_float32() const { return is_always_float32_; }
  // For one that files must not round either.
  Parameter& save_float32() {
    is_always_float32_ = is_saved_as_float32_ = true;
    return *this;
  }
  bool is_saved_as_float32() const { return is_saved_as_float32_ || is_state_; }

  // A frozen weight gets no gradient, and the optimiser leaves it alone.
  void freeze() { is_frozen_ = true; }
  bool is_frozen() const { return is_frozen_; }
  bool is_state() const { return is_state_; }  // See Module::add_state().

  // What the elements hold in a new model: one value, or values drawn evenly from a range. If
  // unset, they are drawn from the model's normal distribution.
  Parameter& start_at(double value) { return start_between(value, value); }
  Parameter& start_between(double low, double high) {
    start_ = {low, high};
    return *this;
  }
  std::optional<std::pair<double, double>> start() const { return start_; }

 private:
  friend class Module;

  std::string name_;
  Tensor value_;
  Sharding sharding_;
  int64_t first_index_ = 0;
  int64_t indices_elsewhere_ = 0;
  std::optional<std::pair<double, double>> start_;
  bool is_always_float32_ = false;
  bool is_saved_as_float32_ = false;
  bool is_frozen_ = false;
  bool is_state_ = false;
};

// Changes whenever one of the tensors is written to.
int64_t sum_of_versions(at::TensorList tensors);

// Binds slots and gives them their old tensors back at the end of the scope.
class ScopedBinding {
 public:
  ScopedBinding() = default;
  ScopedBinding(const ScopedBinding&) = delete;
  ScopedBinding& operator=(const ScopedBinding&) = delete;
  ~ScopedBinding();

  void bind(Parameter& slot, Tensor value) {
    old_.emplace_back(&slot, slot.bind(std::move(value)));
  }

 private:
  std::vector<std::pair<Parameter*, Tensor>> old_;
};

// A base that declares a module type pure: what its methods compute depends only on their arguments
// and on the module's parameters and attributes, and they change nothing else. A region can then
// replay a graph without running the code. See Module::set_pure() for a single module.
struct Pure {};

// The base of the layers that Switchyard ships, whose settings never change once they are built.
struct BuiltIn : Pure {};

// A module and all below it, flattened in a fixed order.
struct Contents {
  template <typename T>
  struct Member {
    T* item;
    std::string name;  // Dotted, from the module that was asked.
    bool built_in;     // Whether its module is, along with every module inside that.
  };

  std::vector<Member<Module>> modules;
  std::vector<Member<Parameter>> parameters;
  std::vector<Member<AttrBase>> attrs;
  size_t structure = 0;  // A hash of the modules' types and their members' names.
  bool pure = true;      // Whether every one of the modules is.
};

struct NamedParameter {
  std::string name;  // Dotted, from the module that was asked.
  Parameter* slot;
};

class Module {
 public:
  // Hooks observe. They get detached tensors, which they may keep but not change. They run once
  // for each call, whether it is eager, compiled or later recomputed.
  using Hook = std::function<void(const std::vector<Tensor>& inputs, const Tensor& output)>;
  using GradientHook = std::function<void(const Tensor& output_gradient)>;

  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  const Contents& contents();  // Valid until a member is added.
  std::vector<NamedParameter> named_parameters(const std::string& prefix = "");
  // Calls `visit` on this module and then on each below it, with a path that is empty or ends
  // in a dot.
  void walk(const std::function<void(Module&, const std::string&)>& visit,
            const std::string& path = "");

  bool is_training() const { return *training_; }
  void train(bool training = true);  // This module and all below it.

  // Outranks what the module's type declares; see Pure. A layer that was handed a user's function,
  // for example, is no longer pure.
  void set_pure(bool pure);

  template <typename T, typename... Args>
  T& add_child(std::string name, Args&&... args) {
    return adopt_child(std::move(name), std::make_unique<T>(std::forward<Args>(args)...));
  }

  template <typename T>
  T& adopt_child(std::string name, std::unique_ptr<T> child) {
    T& reference = *child;
    adopt(std::move(name), std::move(child));
    return reference;
  }

  Parameter& add_parameter(std::string name, Tensor value,
                           Sharding sharding = Sharding::kReplicated);
  // A tensor that is loaded and saved with the weights, but that its module changes by itself. It
  // is frozen, float32, never sharded, and starts at 0.
  Parameter& add_state(std::string name, Tensor value);

  template <typename T>
  AttrOf<T>& add_attr(std::string name, T value) {
    auto attr = std::make_unique<AttrOf<T>>(std::move(name), value);
    AttrOf<T>& reference = *attr;
    attrs_.push_back(std::move(attr));
    forget_contents();
    return reference;
  }

  bool has_hooks(HookKind kind) const {
    return kind == HookKind::kForward ? !hooks_.empty() : !gradient_hooks_.empty();
  }
  // Through this thread's Listener. `tensors` are the inputs and the output, or its gradient.
  void run_hooks(HookKind kind, at::TensorList tensors) const;
  // Runs the forward hooks, and attaches the gradient hooks to the output.
  void finish_call(at::TensorList inputs_and_output) const;

 protected:
  void add_hook(Hook hook);
  void add_gradient_hook(GradientHook hook);
  void clear_hooks();

 private:
  void adopt(std::string name, std::unique_ptr<Module> child);
  void forget_contents();
  bool is_built_in() const;
  bool is_pure() const;

  Module* parent_ = nullptr;
  std::vector<std::pair<std::string, std::unique_ptr<Module>>> children_;
  std::deque<Parameter> parameters_;
  std::vector<std::unique_ptr<AttrBase>> attrs_;
  std::vector<Hook> hooks_;
  std::vector<GradientHook> gradient_hooks_;
  std::mutex contents_mutex_;
  std::optional<Contents> contents_;
  std::optional<bool> pure_;
  Attr<bool>& training_ = add_attr("training", true);
};

// A module from tensors to a tensor. Calling it runs Derived::forward and then the hooks.
template <typename Derived>
class Layer : public Module {
 public:
  using Module::add_gradient_hook;
  using Module::add_hook;
  using Module::clear_hooks;

  template <typename... Tensors>
  Tensor operator()(const Tensors&... inputs) const {
    Tensor output = static_cast<const Derived&>(*this).forward(inputs...);
    finish_call({inputs..., output});
    return output;
  }

 private:
  Layer() = default;
  friend Derived;
};

}  // namespace switchyard::nn
