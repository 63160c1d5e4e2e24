// What lets one source compile for the host and the device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define EXPERTWAY_SHARED __host__ __device__ __forceinline__
#else
#define EXPERTWAY_SHARED inline
#endif

namespace expertway {

template <class T>
EXPERTWAY_SHARED constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
EXPERTWAY_SHARED constexpr T larger(T a, T b) {
  return a < b ? b : a;
}
template <class T>
EXPERTWAY_SHARED constexpr T divide_up(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}
template <class T>
EXPERTWAY_SHARED constexpr T round_up(T value, T multiple) {
  return divide_up(value, multiple) * multiple;
}

template <class To, class From>
EXPERTWAY_SHARED To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(to));
  return to;
}

}  // namespace expertway
