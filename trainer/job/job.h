// A job: what a YAML file and its overrides say. The initial values here are the defaults.
#pragma once

#include "parallel/degrees.h"
#include "parallel/device_names.h"
#include "quantize/settings.h"
#include "trainer/job/compile_settings.h"
#include "trainer/job/data_settings.h"
#include "trainer/job/lora_settings.h"
#include "trainer/job/optimizer_settings.h"
#include "trainer/job/profiling_settings.h"
#include "trainer/job/saving_settings.h"
#include "trainer/objectives/registry.h"
#include "trainer/optim/lr_schedule.h"

namespace switchyard::trainer {

enum class ModelInit : uint8_t { kAuto, kRandom };
enum class AuxLossScope : uint8_t { kSequence, kBatch };

struct Job {
  struct {
    std::string dump_folder = "outputs/run";
    parallel::DeviceChoice device = parallel::DeviceChoice::kAuto;
  } job;
  struct {
    std::optional<std::string> path;
    ModelInit init = ModelInit::kAuto;
    Json config = Json::object();
    Json upcycle = Json::object();
  } model;
  LoraSettings lora;
  DataSettings data;
  struct {
    int64_t steps = 1000;
    std::optional<double> epochs;  // Inputs turns it into steps, and unsets it.
    int64_t seq_len = 2048;
    int64_t global_batch_size = 32;
    std::optional<int64_t> local_batch_size;
    double max_norm = 1;
    at::ScalarType mixed_precision_param = parallel::kAutoDtype;
    std::string objective = kAutoObjective;  // Inputs makes it a key of `objectives`.
  } training;
  Objectives objectives = registered_objectives();  // Each has a section of its own.
  OptimizerSettings optimizer;
  Schedule lr_scheduler;
  struct {
    std::optional<double> aux_loss_coeff;
    AuxLossScope aux_loss_scope = AuxLossScope::kSequence;
    std::optional<double> load_balance_coeff;
    double z_loss_coeff = 0;
    std::optional<int64_t> max_rows_per_round;
    std::optional<double> capacity_factor;
  } moe;
  parallel::Degrees parallelism;
  CheckpointingSettings activation_checkpoint;
  CompileSettings compile;
  SavingSettings checkpoint;
  struct {
    int64_t freq = 100;
    int64_t steps = -1;
  } validation;
  struct {
    int64_t log_freq = 10;
    bool enable_tensorboard = false;
    std::string save_tb_folder = "tb";
  } metrics;
  ProfilingSettings profiling;
  struct {
    double init_timeout_seconds = 300;
    double train_timeout_seconds = 100;
  } comm;
  struct {
    int64_t seed = 0;
    bool deterministic = false;
    int64_t verify_steps = 3;
  } debug;
  bool quantize_enable = false;
  quantize::Settings quantize;

  Options options();  // Bound to this object.
  Json values() const;
  bool loads_weights() const { return model.path && model.init == ModelInit::kAuto; }
};

Job read_job(const fs::path& file, std::span<const std::string> overrides);

}  // namespace switchyard::trainer
