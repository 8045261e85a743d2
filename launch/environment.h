#pragma once

namespace switchyard::launch {

// Makes the process fit for the libraries that it uses, whatever started it. It must come before
// the first thread and the first tensor.
void prepare_process();

}  // namespace switchyard::launch
