#include "trainer/job/lora_settings.h"

#include "base/error.h"
#include "base/log.h"
#include "models/adapters/peft_folder.h"
#include "trainer/job/job.h"

namespace switchyard::trainer {

void LoraSettings::declare(Options& options) {
  options
      .add("r", r,
           "The rank of the adapters that train over frozen weights; 0 trains the weights "
           "themselves.")
      .at_least(0)
      .at_most(kLargestRank);
  options.add("alpha", alpha, "An update is scaled by alpha / r; r if unset.").above(0);
  options.add("target_modules", target_modules,
              "The layers that get one: all-linear, or parts of their names such as [self_attn, "
              "layers.0]. Experts count, and routers and the head do not.");
  options.add("modules_to_save", modules_to_save,
              "Modules that train whole, named in the same way: [embed_tokens, lm_head, gate].");
  options.add("use_rslora", use_rslora, "Scale by alpha / sqrt(r) instead.");
  options.add("path", path,
              "A peft adapter's folder to start from. If r is unset, it gives r, alpha and "
              "use_rslora.");
}

void LoraSettings::save_token_tables() {
  for (const char* table : {"embed_tokens", "lm_head"}) {
    if (std::ranges::count(modules_to_save, table) > 0) continue;
    log::info("lora.modules_to_save gains {}, so that the new tokens are learned", table);
    modules_to_save.emplace_back(table);
  }
}

void settle_lora(Job& job) {
  LoraSettings& lora = job.lora;
  if (lora.path && !lora.is_on()) {
    const models::LoraConfig own = models::PeftFolder(*lora.path, "lora.path").config();
    lora.r = own.r;
    lora.alpha = lora.alpha ? lora.alpha : own.alpha;
    lora.use_rslora |= own.use_rslora;
  }
  if (!lora.is_on()) {
    // Training every weight at an adapter's learning rate would wreck the model.
    require(!lora.alpha && !lora.use_rslora && lora.modules_to_save.empty() &&
                lora.target_modules == LoraSettings().target_modules,
            "the job has lora settings, but lora.r is 0; give a rank such as 16, or remove them");
    return;
  }
  require(job.loads_weights(),
          "lora.r adapts trained weights, so it needs model.path, and "
          "model.init must be auto");
  const auto refuse_if = [](bool is_set, const char* key, const char* why) {
    require(!is_set, "{} cannot go with lora.r: {}", key, why);
  };
  constexpr const char* kNoPlace = "an adapter has no place for what it changes";
  refuse_if(!job.optimizer.freeze.empty(), "optimizer.freeze",
            "lora.target_modules and lora.modules_to_save say what trains");
  refuse_if(!job.model.upcycle.empty(), "model.upcycle", kNoPlace);
  refuse_if(job.model.config.contains("router"), "model.config.router", kNoPlace);
  refuse_if(job.moe.load_balance_coeff > 0, "moe.load_balance_coeff", kNoPlace);
  refuse_if(trains_prediction_layer(job), "mtp.loss_coeff", kNoPlace);
  job.moe.load_balance_coeff = 0;
}

}  // namespace switchyard::trainer
