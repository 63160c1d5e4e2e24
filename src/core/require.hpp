#pragma once

#include <fmt/format.h>

#include <utility>

#include "expertway/error.hpp"

namespace expertway {

template <class... Args>
[[noreturn]] void raise(ErrorCode code, fmt::format_string<Args...> message, Args&&... args) {
  throw Error(code, fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) [[unlikely]] {
    raise(ErrorCode::kInvalidArgument, message, std::forward<Args>(args)...);
  }
}

}  // namespace expertway
