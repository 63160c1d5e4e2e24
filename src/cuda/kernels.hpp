// The compiled kernels. Each takes its call as the only argument.
#pragma once

#include <array>

#include "core/calls.hpp"
#include "transfer/call.hpp"

namespace expertway::cuda {

// The most warps with which no aligned kernel spills registers. A spill in a row loop costs a tenth of the speed.
inline constexpr int kWorkerWarps = 14;
inline constexpr int kBlockThreads = (kWorkerWarps + 2) * 32;
inline constexpr int kCrossingThreads = kWorkerWarps * 32;
inline constexpr int kStaticSharedBytes = 4096;  // At most, beside a kernel's scratch memory.

// Long pieces keep more bytes in flight for each instruction. Short ones give every warp a share of a small batch.
inline constexpr PieceSizes kStreamingPieces{
    .copy_bytes = 7168, .cast_elements = 1024, .sum_bytes = 2048, .tail_with_row = true};
inline constexpr PieceSizes kDecodePieces{
    .copy_bytes = 4096, .cast_elements = 1024, .sum_bytes = 1024, .tail_with_row = false};

inline constexpr int kDecodeWarps = 24;
inline constexpr int kDecodeThreads = kDecodeWarps * 32;
inline constexpr int kPlanningWarps = kDecodeWarps - 3;
// The sizes of the decode kernels' tables.
inline constexpr int kDecodeRoutes = 2048;  // Of one slice of every rank.
inline constexpr int kDecodeSlice = 64;
inline constexpr int kDecodeChoices = 512;  // Of one slice.
inline constexpr int kDecodeTokens = 8192;  // Of all ranks.
inline constexpr int kDecodeExperts = 1024;
inline constexpr int kDecodeScratchBytes = 92 << 10;

/// One for each instantiation of a kernel that moves rows, apart from `times_waits`.
inline constexpr auto kVariants = std::to_array<KernelVariant>({{DType::kBFloat16, true},
                                                                {DType::kBFloat16, false},
                                                                {DType::kFloat16, true},
                                                                {DType::kFloat16, false},
                                                                {DType::kFloat32, true},
                                                                {DType::kFloat32, false},
                                                                {.aligned = true, .extras = true},
                                                                {.aligned = false, .extras = true}});

const void* dispatch_kernel(KernelVariant variant);
const void* combine_kernel(KernelVariant variant);
const void* decode_dispatch_kernel(KernelVariant variant);
const void* decode_combine_kernel(KernelVariant variant);
const void* barrier_kernel();
const void* count_kernel();
const void* map_kernel();
const void* crossing_dispatch_kernel(KernelVariant variant);
const void* crossing_combine_kernel(KernelVariant variant);
const void* crossing_barrier_kernel();
const void* transfer_kernel(Task task, KernelVariant variant, bool crossing);

}  // namespace expertway::cuda
