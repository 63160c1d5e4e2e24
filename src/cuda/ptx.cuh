// Instructions that CUDA C++ has no name for.
#pragma once

#include <cstddef>
#include <cstdint>

namespace expertway::cuda {

/// How long a line should stay in L2.
struct CachePolicy {
  uint64_t bits;

  __device__ static CachePolicy of(int kind) {
    return {kind == 0 ? 0x1000000000000000ULL : kind == 1 ? 0x12F0000000000000ULL : 0x14F0000000000000ULL};
  }
};

// Rows bypass L1: each is used once, and a slot's last contents may still be there.
__device__ __forceinline__ uint4 load_16(const void* from, CachePolicy policy) {
  uint4 value;
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from), "l"(policy.bits));
  return value;
}

__device__ __forceinline__ void store_16(void* to, uint4 value, CachePolicy policy) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(value.x), "r"(value.y),
               "r"(value.z), "r"(value.w), "l"(policy.bits));
}

/// The address and the size are multiples of 16. Does nothing before Hopper.
__device__ __forceinline__ void prefetch_to_l2([[maybe_unused]] const void* from, [[maybe_unused]] int bytes,
                                               [[maybe_unused]] CachePolicy policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes),
               "l"(policy.bits));
#endif
}

__device__ __forceinline__ void prefetch_line_to_l1(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}

/// Drops a 128-byte line from L2 without writing it back. Its contents become undefined.
__device__ __forceinline__ void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint64_t load_acquire_shared(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.cta.shared.u64 %0, [%1];" : "=l"(value) : "r"(shared_address(word)) : "memory");
  return value;
}

__device__ __forceinline__ void store_release_shared(uint64_t* word, uint64_t value) {
  asm volatile("st.release.cta.shared.u64 [%0], %1;" ::"r"(shared_address(word)), "l"(value) : "memory");
}

/// A barrier among `kThreads` threads, which may reach it from different places. Returns whether all passed true.
template <int kThreads>
__device__ __forceinline__ bool barrier_and(bool value) {
  uint32_t all;
  asm volatile(
      "{ .reg .pred mine, everyones;\n"
      "  setp.ne.u32 mine, %1, 0;\n"
      "  barrier.cta.red.and.pred everyones, 1, %2, mine;\n"
      "  selp.u32 %0, 1, 0, everyones; }"
      : "=r"(all)
      : "r"(static_cast<uint32_t>(value)), "n"(kThreads)
      : "memory");
  return all != 0;
}

__device__ __forceinline__ int64_t global_timer_ns() {
  int64_t now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  return now;
}

/// With programmatic dependent launch: waits until the kernel before this one has ended and its writes are visible.
__device__ __forceinline__ void await_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel be placed on the GPU. Its own `await_earlier_kernel` still waits for this one's end.
__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace expertway::cuda
