// Environment variables as people set them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace expertway {

/// Env files leave quotes and Windows line ends in a value, and scripts leave brackets or a separator.
inline constexpr std::string_view kPadding = " \t\r\n\"',;[]";

/// One that has a value.
struct Variable {
  std::string_view name;
  std::string value;

  /// Without its padding. None if that leaves nothing.
  static std::optional<Variable> read(const char* name);

  [[nodiscard]] std::string lowered() const;
  [[nodiscard]] bool flag() const;
  [[noreturn]] void refuse(std::string_view expected) const;
};

}  // namespace expertway
