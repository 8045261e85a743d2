#include "trainer/saving_settings.h"

namespace switchyard::trainer {

void SavingSettings::declare(Options& options) {
  options.add("enable", enable, "Save checkpoints to resume from.").only_default();
  options
      .add("export_dtype", export_dtype,
           "The type of model/; auto is the loaded weights', or float32.")
      .one_of({"auto", "float32", "bfloat16", "float16"});
  options.unbuilt({"interval", "interval_minutes", "keep_latest_k", "async_mode", "load_step",
                   "initial_load_path", "allow_changes"});
}

}  // namespace switchyard::trainer
