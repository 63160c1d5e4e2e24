#include "core/environment.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>

#include "core/require.hpp"

namespace expertway {

std::optional<Variable> Variable::read(const char* name) {
  const char* set = std::getenv(name);
  const std::string_view text = set == nullptr ? "" : set;
  const size_t first = text.find_first_not_of(kPadding);
  if (first == std::string_view::npos) return std::nullopt;
  return Variable{name, std::string(text.substr(first, text.find_last_not_of(kPadding) + 1 - first))};
}

std::string Variable::lowered() const {
  std::string word = value;
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return word;
}

bool Variable::flag() const {
  const auto among = [word = lowered()](const auto& words) { return std::ranges::count(words, word) > 0; };
  if (among(std::array{"1", "true", "yes", "y", "on"})) return true;
  if (among(std::array{"0", "false", "no", "n", "off"})) return false;
  refuse("1, true, yes or on, or else 0, false, no or off");
}

void Variable::refuse(std::string_view expected) const {
  raise(ErrorCode::kInvalidArgument, "{} is '{}'; expected {}", name, value, expected);
}

}  // namespace expertway
