#include "models/kv_cache.h"

namespace switchyard::models {

at::Tensor History::append(const at::Tensor& x_BS, int64_t window) {
  const int64_t added = x_BS.size(1);
  if (window > 0) begin_ = std::max(begin_, end_ - (window - 1));
  if (!buffer_.defined() || end_ + added > buffer_.size(1)) {
    const int64_t kept = end_ - begin_;
    std::vector<int64_t> sizes = x_BS.sizes().vec();
    sizes[1] = (kept + added) * 5 / 4;  // The spare room makes appending linear in all.
    const at::Tensor grown = at::empty(sizes, x_BS.options());
    if (kept > 0) grown.slice(1, 0, kept).copy_(buffer_.slice(1, begin_, end_));
    buffer_ = grown;
    begin_ = 0;
    end_ = kept;
  }
  buffer_.narrow(1, end_, added).copy_(x_BS);
  end_ += added;
  return buffer_.slice(1, begin_, end_);
}

}  // namespace switchyard::models
