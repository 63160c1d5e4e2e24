// The compiled kernels. Each takes its call as the only argument.
#pragma once

#include "expertway/tensor.hpp"

namespace expertway::cuda {

inline constexpr int kWorkerWarps = 14;
inline constexpr int kBlockThreads = (kWorkerWarps + 2) * 32;

const void* dispatch_kernel(DType dtype, bool aligned);
const void* combine_kernel(DType dtype, bool aligned);
const void* barrier_kernel();
const void* count_kernel();

}  // namespace expertway::cuda
