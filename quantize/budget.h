// Mixed bits: which of the plan's options each matrix gets, so as to lose least within a budget.
#pragma once

#include "quantize/task.h"

namespace switchyard::quantize {

// Matrices that take the same option, with its size and its cost for each.
struct BudgetUnit {
  std::vector<double> bits;
  std::vector<double> costs;
};

// Starts every unit at its smallest option, and then keeps taking the change that saves the most
// cost for each further bit, as long as one fits.
std::vector<size_t> spend(const std::vector<BudgetUnit>& units, double bits);

// For each free tensor, by name, the index of its option. It runs on one rank, a part at a time.
Json choose_options(const Task& task);
void take_options(const Plan& plan, const Json& choices, Layout& layout);

}  // namespace switchyard::quantize
