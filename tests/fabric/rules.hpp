// How a call fails.
#pragma once

#include <fmt/ranges.h>
#include <rdma/fi_errno.h>

#include <algorithm>
#include <exception>
#include <stdexcept>
#include <string_view>
#include <type_traits>

namespace mock_fabric {

/// Prints and counts.
void report_broken_rule(std::string_view message);

template <class... Args>
void rule(bool kept, fmt::format_string<Args...> message, Args&&... args) {
  if (!kept) throw std::runtime_error(fmt::format(message, std::forward<Args>(args)...));
}

/// Turns a function that may throw into one for libfabric's tables.
template <auto kFunction>
constexpr auto kChecked = []<class... Args>(Args... args) -> std::invoke_result_t<decltype(kFunction), Args...> {
  try {
    return kFunction(args...);
  } catch (const std::exception& error) {
    report_broken_rule(error.what());
    return -FI_EINVAL;
  }
};

/// Fits any place in libfabric's tables.
template <class Result, class... Args>
Result unsupported(Args... /*args*/) {
  report_broken_rule("the call is one that the mock does not have");
  return -FI_ENOSYS;
}

template <class Bits>
constexpr bool has_all(Bits bits, std::type_identity_t<Bits> wanted) {
  return (bits & wanted) == wanted;
}

}  // namespace mock_fabric
