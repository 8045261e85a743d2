// Where a command computes, and in which type.
#pragma once

#include "parallel/device_names.h"
#include "parallel/world.h"

namespace switchyard::parallel {

// `choice` is from the option `key`. auto takes a GPU if one can be used, and warns if there is one
// that cannot.
at::Device choose_device(DeviceChoice choice, std::string_view key, int64_t local_rank = 0);

// The counts of routed rows differ from call to call, and would leave a GPU's memory in fragments
// if its segments could not grow. What PYTORCH_ALLOC_CONF says stands. choose_device() calls it.
void prefer_expandable_segments();

// choose_device() on all ranks, which then communicate on their devices. Rejects ranks
// that differ in kind, or share a card.
at::Device open_device(DeviceChoice choice, World& world, std::string_view key = "job.device");

// kAutoDtype becomes bfloat16 on a GPU that has units for it, and float32 elsewhere. Training asks
// the CPU too, through the second form.
at::ScalarType choose_dtype(at::ScalarType choice, at::Device device);
at::ScalarType choose_dtype(at::ScalarType choice, bool has_bfloat16_units);

// Dense multiply-adds per second, times two, from the maker's data sheet for a card of this name.
std::optional<double> known_peak_flops(const std::string& card, at::ScalarType dtype);

}  // namespace switchyard::parallel
