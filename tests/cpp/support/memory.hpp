// How a test reaches the memory of the device that it runs on.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>

#include "expertway/tensor.hpp"

namespace expertway::test {

/// The default is the host's.
struct Memory {
  Device device = kCpu;
  std::function<std::shared_ptr<void>(size_t bytes)> allocate = [](size_t bytes) {
    return std::shared_ptr<void>(operator new(bytes), [](void* data) { operator delete(data); });
  };
  /// In either direction, after the work that was already issued.
  std::function<void(void* to, const void* from, size_t bytes)> copy = [](void* to, const void* from, size_t bytes) {
    if (bytes > 0) std::memcpy(to, from, bytes);
  };
};

}  // namespace expertway::test
