// Set-up steps that all ranks take together.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <type_traits>
#include <vector>

#include "expertway/options.hpp"

namespace expertway {

/// Before any other step. It involves no other rank.
void check_group(const Group& group);

template <class T>
std::vector<T> gather(const Group& group, const T& mine) {
  static_assert(std::is_trivially_copyable_v<T>);
  std::vector<T> everyones(group.size, mine);
  if (group.size > 1) group.all_gather(&mine, everyones.data(), sizeof(T));
  return everyones;
}

/// Runs `step`, then meets the other ranks. If it threw on any rank, all throw an `Error` that names that rank.
void together(const Group& group, const std::function<void()>& step);

struct Setting {
  std::string_view name;
  int64_t value;
};

/// Throws on all ranks unless their values are equal.
void require_agreement(const Group& group, const std::vector<Setting>& settings);

}  // namespace expertway
