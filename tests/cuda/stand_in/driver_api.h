#pragma once

namespace switchyard::stand_in {

// The driver's function of that name. LibTorch looks up many that it never calls, so for one that
// the stand-in lacks, this gives a function that refuses.
void* driver_entry_point(const char* name);

}  // namespace switchyard::stand_in
