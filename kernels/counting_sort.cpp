#include "kernels/counting_sort.h"

#include <torch/library.h>

#include <numeric>

#include "kernels/gpu/on_gpu.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace {

void sort_on_cpu(const SortedChoices& out, const Tensor& choice_TK, int64_t first_key) {
  const int64_t num_keys = out.offsets_E.numel();
  const std::span choices(choice_TK.const_data_ptr<int64_t>(), choice_TK.numel());
  const auto key_of = [&](int64_t choice) {
    return choice < first_key ? num_keys : std::min(choice - first_key, num_keys);
  };
  std::vector<int32_t> next(num_keys + 2);
  for (const int64_t choice : choices) ++next[key_of(choice) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::copy_n(next.begin() + 1, num_keys, out.offsets_E.data_ptr<int32_t>());

  auto* pairs = out.pairs_R.data_ptr<int64_t>();
  auto* rows = out.rows_R.data_ptr<int64_t>();
  auto* inverse = out.inverse_TK.data_ptr<int64_t>();
  const int64_t kept = out.pairs_R.numel();
  const int64_t width = choice_TK.size(1);
  for (int64_t pair = 0; pair < std::ssize(choices); ++pair) {
    const int64_t place = next[key_of(choices[pair])]++;
    inverse[pair] = place < kept ? place : -1;
    if (place >= kept) continue;
    pairs[place] = pair;
    rows[place] = pair / width;
  }
}

std::tuple<Tensor, Tensor, Tensor, Tensor> sort_choices_kernel(const Tensor& choice_TK,
                                                               int64_t first_key, int64_t num_keys,
                                                               int64_t kept) {
  TORCH_CHECK(choice_TK.dim() == 2 && choice_TK.dtype() == at::kLong && kept >= 0 &&
                  kept <= choice_TK.numel() && choice_TK.numel() <= INT32_MAX,
              "sort_choices cannot keep ", kept, " of ", choice_TK.dtype(), choice_TK.sizes());
  SortedChoices out{choice_TK.new_empty({kept}), choice_TK.new_empty({kept}),
                    choice_TK.new_empty({num_keys}, at::kInt),
                    choice_TK.new_empty(choice_TK.sizes())};
  if (choice_TK.is_cpu()) {
    sort_on_cpu(out, choice_TK.contiguous(), first_key);
  } else if (find_gpu(choice_TK.device()) != nullptr) {
    on_gpu::sort_choices(out, choice_TK.contiguous(), first_key);
  } else {
    out = reference::sort_choices(choice_TK, first_key, num_keys, kept);
  }
  return {out.pairs_R, out.rows_R, out.offsets_E, out.inverse_TK};
}

}  // namespace

// It runs outside regions, and so needs no Meta kernel.
TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  library.def(
      "sort_choices(Tensor choice, int first_key, int num_keys, int kept) -> "
      "(Tensor, Tensor, Tensor, Tensor)",
      {kPure});
  library.impl("sort_choices",
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, sort_choices_kernel));
}

SortedChoices sort_choices(const Tensor& choice_TK, int64_t first_key, int64_t num_keys,
                           int64_t kept) {
  static const auto op = find_operator<decltype(sort_choices_kernel)>("switchyard::sort_choices");
  const auto [pairs, rows, offsets, inverse] = op.call(choice_TK, first_key, num_keys, kept);
  return {pairs, rows, offsets, inverse};
}

SortedChoices reference::sort_choices(const Tensor& choice_TK, int64_t first_key, int64_t num_keys,
                                      int64_t kept) {
  const Tensor key_N = (choice_TK.flatten() - first_key).clamp_max(num_keys);
  const auto [sorted_N, order_N] =
      key_N.masked_fill(key_N < 0, num_keys).sort(/*stable=*/true, 0, false);
  const Tensor pairs_R = order_N.narrow(0, 0, kept);
  const Tensor place_N = order_N.argsort();
  return {pairs_R, pairs_R.div(std::max<int64_t>(choice_TK.size(1), 1), "trunc"),
          at::searchsorted(sorted_N, at::arange(num_keys, sorted_N.options()), /*out_int32=*/true,
                           /*right=*/true),
          place_N.masked_fill(place_N >= kept, -1).view_as(choice_TK)};
}

}  // namespace switchyard::kernels
