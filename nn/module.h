// A small module system that a tracer can see into. LibTorch's has no hooks, and keeps settings in
// plain members, which a trace would bake in unnoticed.
#pragma once

#include <ATen/ATen.h>

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

namespace switchyard::nn {

using at::Tensor;

// How a parameter is split between ranks. Layers declare it and parallel/ acts on it.
enum class Sharding : uint8_t {
  kReplicated,
  kByExpert,  // Dimension 0 counts experts.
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

 private:
  std::string name_;
  Tensor value_;
  Sharding sharding_;
};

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

// A setting of a module. A compiled region guards on those that it read while being traced.
class AttrBase {
 public:
  using Value = std::variant<bool, int64_t, double>;

  AttrBase(std::string name, Value value) : name_(std::move(name)), value_(value) {}
  AttrBase(const AttrBase&) = delete;
  AttrBase& operator=(const AttrBase&) = delete;
  virtual ~AttrBase() = default;

  const std::string& name() const { return name_; }
  const Value& peek() const { return value_; }  // Does not count as a read.

  // Reads on this thread are appended to `log` until the next call. Returns the previous log.
  static std::vector<const AttrBase*>* record_reads(std::vector<const AttrBase*>* log);

 protected:
  const Value& read() const;
  void write(Value value) { value_ = value; }

 private:
  std::string name_;
  Value value_;
};

template <typename T>
class Attr final : public AttrBase {
 public:
  Attr(std::string name, T value) : AttrBase(std::move(name), value) {}

  T operator*() const { return std::get<T>(read()); }
  void set(T value) { write(value); }
};

class Module;

// A module and all below it, flattened in a fixed order.
struct Contents {
  std::vector<Parameter*> parameters;
  std::vector<const AttrBase*> attrs;
  size_t structure = 0;  // A hash of the modules' types and their members' names.
  bool hooked = false;
};

struct NamedParameter {
  std::string name;  // Dotted, from the module that was asked.
  Parameter* slot;
};

class Module {
 public:
  using Hook = std::function<void(const std::vector<Tensor>& inputs, const Tensor& output)>;

  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  Contents contents();
  std::vector<NamedParameter> named_parameters(const std::string& prefix = "");
  std::vector<std::string> attr_names();  // In the order of contents().attrs.
  // Calls `visit` on this module and then on each below it, with a path that is empty or ends
  // in a dot.
  void walk(const std::function<void(Module&, const std::string&)>& visit,
            const std::string& path = "");

  template <typename T, typename... Args>
  T& add_child(std::string name, Args&&... args) {
    auto child = std::make_unique<T>(std::forward<Args>(args)...);
    T& reference = *child;
    children_.emplace_back(std::move(name), std::move(child));
    return reference;
  }

  Parameter& add_parameter(std::string name, Tensor value,
                           Sharding sharding = Sharding::kReplicated) {
    return parameters_.emplace_back(std::move(name), std::move(value), sharding);
  }

  template <typename T>
  Attr<T>& add_attr(std::string name, T value) {
    auto attr = std::make_unique<Attr<T>>(std::move(name), value);
    Attr<T>& reference = *attr;
    attrs_.push_back(std::move(attr));
    return reference;
  }

 protected:
  std::vector<Hook>& hooks() { return hooks_; }
  const std::vector<Hook>& hooks() const { return hooks_; }

 private:
  void collect(Contents& into);

  std::vector<std::pair<std::string, std::unique_ptr<Module>>> children_;
  std::deque<Parameter> parameters_;
  std::vector<std::unique_ptr<AttrBase>> attrs_;
  std::vector<Hook> hooks_;
};

// A module from tensors to a tensor. Calling it runs Derived::forward and then the hooks.
template <typename Derived>
class Layer : public Module {
 public:
  // A hook sees every call, a checkpoint's recomputation included.
  void add_hook(Hook hook) { hooks().push_back(std::move(hook)); }
  void clear_hooks() { hooks().clear(); }

  template <typename... Tensors>
  Tensor operator()(const Tensors&... inputs) const {
    Tensor output = static_cast<const Derived&>(*this).forward(inputs...);
    for (const Hook& hook : hooks()) hook({inputs...}, output);
    return output;
  }

 private:
  Layer() = default;
  friend Derived;
};

}  // namespace switchyard::nn
