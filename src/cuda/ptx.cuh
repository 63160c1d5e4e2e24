// Instructions that CUDA C++ has no name for.
#pragma once

#include <cstddef>
#include <cstdint>

namespace expertway::cuda {

/// How long a line should stay in L2.
enum class Keep : uint8_t { kNormally, kBriefly };

__device__ __forceinline__ uint4 load_16(const void* from, Keep keep) {
  uint4 value;
  if (keep == Keep::kBriefly) {
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from));
  } else {
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from));
  }
  return value;
}

__device__ __forceinline__ void store_16(void* to, uint4 value, Keep keep) {
  if (keep == Keep::kBriefly) {
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x), "r"(value.y), "r"(value.z),
                 "r"(value.w));
  } else {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x), "r"(value.y), "r"(value.z),
                 "r"(value.w));
  }
}

/// The address and the size are multiples of 16. Does nothing before Hopper.
__device__ __forceinline__ void prefetch_to_l2([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

/// Drops a 128-byte line from L2 without writing it back. Its contents become undefined.
__device__ __forceinline__ void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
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

/// Barrier `id` among whole warps, which may reach it from different places. Returns whether all passed true.
__device__ __forceinline__ bool barrier_and(int id, int threads, bool value) {
  uint32_t all;
  __syncwarp();
  asm volatile(
      "{ .reg .pred mine, everyones;\n"
      "  setp.ne.u32 mine, %1, 0;\n"
      "  barrier.cta.red.and.aligned.pred everyones, %2, %3, mine;\n"
      "  selp.u32 %0, 1, 0, everyones; }"
      : "=r"(all)
      : "r"(static_cast<uint32_t>(value)), "r"(id), "r"(threads)
      : "memory");
  return all != 0;
}

__device__ __forceinline__ int64_t global_timer_ns() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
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
