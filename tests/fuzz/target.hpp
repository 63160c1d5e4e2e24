// What a fuzz target defines, and how it reads its input. libFuzzer drives it, or else seeded random bytes do.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>

namespace expertway::fuzz {

/// Turns any bytes into choices. Once they run out, every choice is zero.
class Input {
 public:
  explicit Input(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  [[nodiscard]] bool empty() const { return bytes_.empty(); }

  template <class Value>
  Value any() {
    Value value{};
    const size_t size = std::min(sizeof(value), bytes_.size());
    if (size > 0) std::memcpy(&value, bytes_.data(), size);
    bytes_ = bytes_.subspan(size);
    return value;
  }

  /// `end` is at most 256.
  int below(size_t end) { return static_cast<int>(any<uint8_t>() % end); }
  bool one_in(size_t cases) { return below(cases) + 1 == static_cast<int>(cases); }

  template <class Choices>
  auto among(const Choices& choices) {
    return choices[below(choices.size())];
  }

 private:
  std::span<const uint8_t> bytes_;
};

inline void insist(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

/// Returns whether the library accepted the input. Throws if it broke a rule.
bool try_input(Input input);

}  // namespace expertway::fuzz
