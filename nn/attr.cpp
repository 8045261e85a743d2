#include "nn/attr.h"

#include <bit>

#include "nn/listener.h"

namespace switchyard::nn {

AttrBase::AttrBase(std::string name, const c10::Scalar& value)
    : name_(std::move(name)), type_(value.type()) {
  poke(value);
}

c10::Scalar AttrBase::read() const {
  Listener* listener = Listener::current();
  return listener == nullptr ? peek() : listener->read(*this);
}

void AttrBase::write(const c10::Scalar& value) {
  Listener* listener = Listener::current();
  listener == nullptr ? poke(value) : listener->write(*this, value);
}

void AttrBase::poke(const c10::Scalar& value) const {
  bits_ = type_ == c10::kDouble ? std::bit_cast<int64_t>(value.toDouble()) : value.toLong();
}

c10::Scalar AttrBase::from_bits(int64_t bits) const {
  if (type_ == c10::kDouble) return std::bit_cast<double>(bits);
  return type_ == c10::kBool ? c10::Scalar(bits != 0) : c10::Scalar(bits);
}

}  // namespace switchyard::nn
