// Stores that bypass the cache. Arm has none outside assembly, and its cores detect streams of writes by themselves.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace expertway::cpu {

inline constexpr size_t kStreamBytes = 16;

inline size_t bytes_until_streamable(const std::byte* to) { return -reinterpret_cast<uintptr_t>(to) % kStreamBytes; }

/// `to` and `bytes` are multiples of `kStreamBytes`.
inline void stream(std::byte* to, const std::byte* from, size_t bytes) {
#ifdef __x86_64__
  for (size_t done = 0; done < bytes; done += kStreamBytes) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
#else
  std::memcpy(to, from, bytes);
#endif
}

inline void finish_streams() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace expertway::cpu
