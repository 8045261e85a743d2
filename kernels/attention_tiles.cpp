// Attention where no kernel knows of documents or windows: it is cut into tiles, each of some
// queries and the keys that they see.
#include <ATen/OpMathType.h>

#include "kernels/attention_parts.h"

namespace switchyard::kernels::attention {
namespace {

constexpr double kDropout = 0;

Tensor widened(X x) { return x.to(at::toOpMathType(x.scalar_type())); }

struct Scores {
  Scores(X q, X k, X seen, double scale) : heads(q.size(1)), groups(k.size(1)) {
    values = by_group(q).matmul(widened(k).mT()).mul_(scale);
    by_head(values).masked_fill_(~seen, -INFINITY);
  }

  // [B, H, S, ...] to [B, G, H / G * S, ...], and back.
  Tensor by_group(X x) const {
    return widened(x).unflatten(1, {groups, heads / groups}).flatten(2, 3);
  }
  Tensor by_head(X x) const {
    return x.unflatten(2, {heads / groups, x.size(2) / (heads / groups)}).flatten(1, 2);
  }
  Tensor weights(X log_sum) const { return (values - by_group(log_sum).unsqueeze(-1)).exp_(); }

  int64_t heads;
  int64_t groups;
  Tensor values;
};

Attended attend_plainly(X q, X k, X v, const Scoring& scoring) {
  return attend_to_seen(q, k, v, is_seen(q, k, scoring.window), scoring.scale);
}

Gradients differentiate_plainly(X grad, X q, X k, X v, X y, X log_sum, const Scoring& scoring) {
  return differentiate_seen(grad, q, k, v, y, log_sum, is_seen(q, k, scoring.window),
                            scoring.scale);
}

// The positions before the queries', which all of them see, or else the queries' own.
Tensor span(X x_BGNd, X q_BHSd, bool own) {
  const int64_t before = x_BGNd.size(2) - q_BHSd.size(2);
  return own ? x_BGNd.slice(2, before) : x_BGNd.slice(2, 0, before);
}

// What to add to the scores, if the window hides any key.
std::optional<Tensor> window_mask(X q, X k, int64_t window) {
  if (window == 0 || k.size(2) <= window) return {};
  return q.new_zeros({q.size(2), k.size(2)}).masked_fill_(~is_seen(q, k, window), -INFINITY);
}

// The CPU's causal kernel pairs the first query with the first key. So the two spans are attended
// to apart, and weighted by their softmax denominators.
Attended attend_cpu(X q, X k, X v, const Scoring& scoring) {
  const std::optional<Tensor> mask = window_mask(q, k, scoring.window);
  const auto flash = [&](X queries, X keys, X values, bool is_causal) {
    return at::_scaled_dot_product_flash_attention_for_cpu(
        packed(queries), packed(keys), packed(values), kDropout, is_causal, mask, scoring.scale);
  };
  if (mask) return flash(q, k, v, false);
  if (q.size(2) == 1) {  // A group's heads pass for its queries, so its keys are read once.
    const auto [y, log_sum] = flash(q.reshape({q.size(0), k.size(1), -1, q.size(3)}), k, v, false);
    return {y.reshape(q.sizes()), log_sum.reshape(q.sizes().slice(0, 3))};
  }
  if (q.size(2) == k.size(2)) return flash(q, k, v, true);
  const auto part = [&](bool own) { return flash(q, span(k, q, own), span(v, q, own), own); };
  const auto [y_before, log_sum_before] = part(false);
  const auto [y_own, log_sum_own] = part(true);
  const Tensor log_sum = at::logaddexp(log_sum_before, log_sum_own);
  const auto weight = [&](X own) { return (own - log_sum).exp().unsqueeze(-1); };
  return {(y_before * weight(log_sum_before) + y_own * weight(log_sum_own)).to(q.scalar_type()),
          log_sum};
}

// Given the whole result and denominator, each span's gradients are exact by themselves.
Gradients differentiate_cpu(X grad, X q, X k, X v, X y, X log_sum, const Scoring& scoring) {
  const std::optional<Tensor> mask = window_mask(q, k, scoring.window);
  const auto flash = [&](X keys, X values, bool is_causal) {
    return at::_scaled_dot_product_flash_attention_for_cpu_backward(
        grad, packed(q), packed(keys), packed(values), y, log_sum, kDropout, is_causal, mask,
        scoring.scale);
  };
  if (mask || q.size(2) == k.size(2)) return flash(k, v, !mask);
  const auto part = [&](bool own) { return flash(span(k, q, own), span(v, q, own), own); };
  const auto [dq_before, dk_before, dv_before] = part(false);
  const auto [dq_own, dk_own, dv_own] = part(true);
  return {dq_before + dq_own, at::cat({dk_before, dk_own}, 2), at::cat({dv_before, dv_own}, 2)};
}

// A part of one document, or the same part of every row.
struct Tile {
  Tensor queries_of(X x) const {
    return x.narrow(0, part.row, rows).slice(2, part.first_query, part.end_query);
  }
  Tensor keys_of(X x) const {
    return x.narrow(0, part.row, rows).slice(2, part.first_key, part.end_key);
  }
  bool is_all_of(X k) const {
    return rows == k.size(0) && part.end_key - part.first_key == k.size(2);
  }

  Document part;
  int64_t rows;
};

std::vector<Tile> cut_into_tiles(X q, X k, const Documents& documents, int64_t window) {
  // A tile of n queries scores n - 1 keys beyond each window, but small tiles multiply slowly.
  const int64_t most = window == 0 ? q.size(2) : std::clamp<int64_t>(window / 4, 64, 256);
  const int64_t before = k.size(2) - q.size(2);
  std::vector<Tile> tiles;
  const auto cut = [&](const Document& d, int64_t rows) {
    for (int64_t first = d.first_query; first < d.end_query; first += most) {
      const int64_t end = std::min(first + most, d.end_query);
      const int64_t earliest = window == 0 ? 0 : before + first + 1 - window;
      tiles.push_back({{d.row, first, end, std::max(d.first_key, earliest), before + end}, rows});
    }
  };
  if (documents.empty() && q.numel() > 0) cut({0, 0, q.size(2), 0, k.size(2)}, q.size(0));
  for (const Document& document : documents) cut(document, 1);
  return tiles;
}

}  // namespace

Attended attend_to_seen(X q, X k, X v, X seen, double scale) {
  const Scores s(q, k, seen, scale);
  const Tensor log_sum = s.by_head(s.values.logsumexp(-1));
  return {empty_heads(q, v.size(3)).copy_(s.by_head(s.weights(log_sum).matmul(widened(v)))),
          log_sum};
}

Gradients differentiate_seen(X grad, X q, X k, X v, X y, X log_sum, X seen, double scale) {
  const Scores s(q, k, seen, scale);
  const Tensor weights = s.weights(log_sum);
  const Tensor g = s.by_group(grad);
  const Tensor of_scores =
      (g.matmul(widened(v).mT()) - (g * s.by_group(y)).sum(-1, true)).mul_(weights).mul_(scale);
  return {empty_heads(q).copy_(s.by_head(of_scores.matmul(widened(k)))),
          empty_heads(k).copy_(of_scores.mT().matmul(s.by_group(q))),
          empty_heads(v).copy_(weights.mT().matmul(g))};
}

Attended attend_in_tiles(X q, X k, X v, const Documents& documents, const Scoring& scoring) {
  const auto attend = q.is_cpu() ? attend_cpu : attend_plainly;
  const std::vector<Tile> tiles = cut_into_tiles(q, k, documents, scoring.window);
  if (tiles.size() == 1) return attend(q, tiles[0].keys_of(k), tiles[0].keys_of(v), scoring);
  const Tensor y = empty_heads(q);
  const Tensor log_sum = empty_log_sums(q);
  for (const Tile& tile : tiles) {
    const Attended own = attend(tile.queries_of(q), tile.keys_of(k), tile.keys_of(v), scoring);
    tile.queries_of(y).copy_(std::get<0>(own));
    tile.queries_of(log_sum).copy_(std::get<1>(own));
  }
  return {y, log_sum};
}

Gradients differentiate_in_tiles(X grad, X q, X k, X v, X y, X log_sum, const Documents& documents,
                                 const Scoring& scoring) {
  const auto differentiate = q.is_cpu() ? differentiate_cpu : differentiate_plainly;
  const std::vector<Tile> tiles = cut_into_tiles(q, k, documents, scoring.window);
  if (tiles.size() == 1 && tiles[0].is_all_of(k))
    return differentiate(grad, q, k, v, y, log_sum, scoring);
  const Tensor dq = empty_heads(q);
  // Under a window, a key lies in several tiles.
  const Tensor dk = at::zeros_like(empty_heads(k), log_sum.scalar_type());
  const Tensor dv = at::zeros_like(dk);
  for (const Tile& t : tiles) {
    const Gradients own =
        differentiate(t.queries_of(grad), t.queries_of(q), t.keys_of(k), t.keys_of(v),
                      t.queries_of(y), t.queries_of(log_sum), scoring);
    t.queries_of(dq).copy_(std::get<0>(own));
    t.keys_of(dk).add_(std::get<1>(own));
    t.keys_of(dv).add_(std::get<2>(own));
  }
  return {dq, dk.to(k.scalar_type()), dv.to(v.scalar_type())};
}

}  // namespace switchyard::kernels::attention
