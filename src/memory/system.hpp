// Small wrappers of Linux calls.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <random>
#include <string_view>
#include <system_error>
#include <utility>

#include "core/require.hpp"

namespace expertway {

/// Passes on the result of a system call, or throws its `errno`.
template <class Result>
Result check_system(Result result, std::string_view action) {
  if (result < 0) raise(ErrorCode::kSystem, "could not {}: {}", action, std::generic_category().message(errno));
  return result;
}

/// Owns a file descriptor, or none.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (*this) close(number_);
  }

  explicit operator bool() const { return number_ >= 0; }
  [[nodiscard]] int number() const { return number_; }

 private:
  int number_ = -1;
};

inline int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

inline uint64_t random_name() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

}  // namespace expertway
