// A caching allocator for CPU tensors. malloc hands large blocks back to the system, so each step
// faults the same pages in again; this keeps them warm. Blocks are split and merged, so sizes that
// change from step to step, as routed tokens do, share the same memory.
#pragma once

#include <c10/core/Allocator.h>

namespace switchyard::kernels {

c10::Allocator& caching_allocator();

// Makes it LibTorch's CPU allocator. Tensors that exist already are unaffected.
void install_caching_allocator();

// Returns the pages of all free blocks to the system.
void release_cached_memory();

size_t allocated_bytes();  // In blocks that are in use.
size_t take_peak_bytes();  // The most that were, since the last call.

}  // namespace switchyard::kernels
