#include "nn/module.h"

#include <c10/util/hash.h>

#include <typeinfo>

namespace switchyard::nn {
namespace {
thread_local std::vector<const AttrBase*>* read_log = nullptr;
}

ScopedBinding::~ScopedBinding() {
  for (; !old_.empty(); old_.pop_back()) old_.back().first->bind(std::move(old_.back().second));
}

std::vector<const AttrBase*>* AttrBase::record_reads(std::vector<const AttrBase*>* log) {
  return std::exchange(read_log, log);
}

const AttrBase::Value& AttrBase::read() const {
  if (read_log != nullptr) read_log->push_back(this);
  return value_;
}

Contents Module::contents() {
  Contents all;
  collect(all);
  return all;
}

void Module::collect(Contents& into) {
  const auto mix = [&](size_t hash) { into.structure = c10::hash_combine(into.structure, hash); };
  const std::hash<std::string> hash;
  mix(typeid(*this).hash_code());
  into.hooked |= !hooks_.empty();
  for (Parameter& parameter : parameters_) {
    into.parameters.push_back(&parameter);
    mix(hash(parameter.name()));
  }
  for (const auto& attr : attrs_) {
    into.attrs.push_back(attr.get());
    mix(hash(attr->name()));
  }
  mix(children_.size());
  for (auto& [name, child] : children_) {
    mix(hash(name));
    child->collect(into);
  }
}

void Module::walk(const std::function<void(Module&, const std::string&)>& visit,
                  const std::string& path) {
  visit(*this, path);
  for (auto& [name, child] : children_) child->walk(visit, path + name + ".");
}

std::vector<NamedParameter> Module::named_parameters(const std::string& prefix) {
  std::vector<NamedParameter> all;
  const auto add = [&](Module& module, const std::string& path) {
    for (Parameter& slot : module.parameters_) all.push_back({path + slot.name(), &slot});
  };
  walk(add, prefix);
  return all;
}

std::vector<std::string> Module::attr_names() {
  std::vector<std::string> all;
  walk([&](Module& module, const std::string& path) {
    for (const auto& attr : module.attrs_) all.push_back(path + attr->name());
  });
  return all;
}

}  // namespace switchyard::nn
