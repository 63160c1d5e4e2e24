// Accesses to words that other ranks or the host touch at the same time. On the GPU they have system scope.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portable.hpp"

namespace expertway {

EXPERTWAY_SHARED uint64_t load_acquire(const uint64_t* word) {
#ifdef __CUDA_ARCH__
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
#else
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
#endif
}

EXPERTWAY_SHARED void store_release(uint64_t* word, uint64_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
#else
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
#endif
}

// For a word that vouches only for itself and for earlier kernels. The GPU then needs no fence, which would cost a
// microsecond. The CPU has no kernel boundaries, so there these are an acquire and a release.
EXPERTWAY_SHARED uint64_t load_word(const uint64_t* word) {
#ifdef __CUDA_ARCH__
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
#else
  return load_acquire(word);
#endif
}

EXPERTWAY_SHARED void store_word(uint64_t* word, uint64_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
#else
  store_release(word, value);
#endif
}

/// For a result that several channels may store at once. It orders nothing.
template <class T>
EXPERTWAY_SHARED void store_relaxed(T* place, std::type_identity_t<T> value) {
#ifdef __CUDA_ARCH__
  *static_cast<volatile T*>(place) = value;
#else
  __atomic_store_n(place, value, __ATOMIC_RELAXED);
#endif
}

/// Among one rank's channels. Returns the old value.
EXPERTWAY_SHARED uint64_t fetch_add(uint64_t* word, uint64_t amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(word), amount);
#else
  return __atomic_fetch_add(word, amount, __ATOMIC_RELAXED);
#endif
}

/// Likewise.
EXPERTWAY_SHARED uint64_t swap_word(uint64_t* word, uint64_t value) {
#ifdef __CUDA_ARCH__
  return atomicExch(reinterpret_cast<unsigned long long*>(word), value);
#else
  return __atomic_exchange_n(word, value, __ATOMIC_RELAXED);
#endif
}

/// `fetch_add` as an acquire and a release, at system scope.
EXPERTWAY_SHARED uint64_t fetch_add_ordered(uint64_t* word, uint64_t amount) {
#ifdef __CUDA_ARCH__
  uint64_t old;
  asm volatile("atom.acq_rel.sys.global.add.u64 %0, [%1], %2;" : "=l"(old) : "l"(word), "l"(amount) : "memory");
  return old;
#else
  return __atomic_fetch_add(word, amount, __ATOMIC_ACQ_REL);
#endif
}

// A caller's counters are shared only with its kernels on the same device, so on the GPU these have that scope.
EXPERTWAY_SHARED int32_t load_acquire(const int32_t* counter) {
#ifdef __CUDA_ARCH__
  int32_t value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
#else
  return __atomic_load_n(counter, __ATOMIC_ACQUIRE);
#endif
}

EXPERTWAY_SHARED void add_release(int32_t* counter, int32_t amount) {
#ifdef __CUDA_ARCH__
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
#else
  __atomic_fetch_add(counter, amount, __ATOMIC_RELEASE);
#endif
}

}  // namespace expertway
