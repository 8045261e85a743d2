#pragma once

namespace switchyard::launch {

// Makes the process fit for the libraries that it uses, whatever started it. It must come before
// the first thread and the first tensor.
void prepare_process();

// Exits without running static destructors, since LibTorch takes nearly as long to deregister its
// operators as to register them. Where a normal exit is needed, it returns `status` instead.
int finish_process(int status);

}  // namespace switchyard::launch
