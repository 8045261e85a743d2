#include "trainer/metrics/routing_log.h"

#include "base/log.h"

namespace switchyard::trainer {
namespace {

using at::Tensor;

// Young routers often crowd for some steps, and then spread out by themselves.
constexpr int64_t kRowsBeforeWarning = 3;

template <typename T>
Json to_list(const Tensor& x_N) {
  const auto values = x_N.accessor<T, 1>();
  Json list = Json::array();
  for (int64_t i = 0; i < values.size(0); ++i) list.push_back(values[i]);
  return list;
}

// At least half of the experts get under a tenth of an even share, in a batch large enough to tell.
bool has_collapsed(const Tensor& load_E) {
  const auto share = load_E.mean(at::kDouble).item<double>();
  return share >= 4 && 2 * (load_E < share / 10).sum().item<int64_t>() >= load_E.numel();
}

}  // namespace

RoutingLog::RoutingLog(const models::ModelConfig& config)
    : config_(config), router_(models::make_router(config)) {}

void RoutingLog::record(const StepStats& stats, Json& row) {
  Json loads = Json::array();
  Json layers = Json::array();
  double worst_overload = 0;
  int64_t all_idle = 0;
  std::vector<int64_t> collapsed;
  for (int64_t l = 0; l < std::ssize(config_.layers); ++l) {
    if (!config_.layers[l].has_experts) {
      loads.push_back(Json::array());
      continue;
    }
    const Tensor load_E = stats.load_LE[l];
    const auto overload = (load_E.max() / load_E.mean(at::kDouble)).item<double>();
    const auto idle = (load_E == 0).sum().item<int64_t>();
    Json layer = {{"layer", l},
                  {"overload", overload},
                  {"idle", idle},
                  {"entropy", stats.means_LN[l][models::Routed::kEntropy].item<double>()}};
    const std::vector<Tensor> means = router_->measures_in(stats.means_LN[l]);
    for (size_t i = 0; i < means.size(); ++i) {
      const Json values = to_list<double>(means[i]);
      layer["measures"][router_->measures()[i].name] = values.size() == 1 ? values[0] : values;
    }
    layers.push_back(std::move(layer));
    loads.push_back(to_list<int64_t>(load_E));
    worst_overload = std::max(worst_overload, overload);
    all_idle += idle;
    if (has_collapsed(load_E)) collapsed.push_back(l);
  }

  row["aux_loss"] = stats.aux_loss;
  row["z_loss"] = stats.z_loss;
  if (config_.make_router) row["router_loss"] = stats.router_loss;
  row["worst_overload"] = worst_overload;
  row["idle_experts"] = all_idle;
  row["router_entropy"] = stats.means_LN.select(1, models::Routed::kEntropy).sum().item<double>() /
                          static_cast<double>(layers.size());
  row["routing"] = std::move(layers);
  row["expert_load"] = std::move(loads);
  watch_for_collapse(stats.step, collapsed);
}

void RoutingLog::watch_for_collapse(int64_t step, const std::vector<int64_t>& collapsed_layers) {
  collapsed_rows_ = collapsed_layers.empty() ? 0 : collapsed_rows_ + 1;
  if (collapsed_rows_ != kRowsBeforeWarning) return;
  log::warn(
      "routing is collapsing: at step {}, half or more of the experts in layer{} {} get almost no "
      "tokens; raise moe.{}, or lower optimizer.lr",
      step, collapsed_layers.size() == 1 ? "" : "s", fmt::join(collapsed_layers, ", "),
      config_.balance.stores_bias ? "load_balance_coeff" : "aux_loss_coeff");
}

}  // namespace switchyard::trainer
