// Set-up steps that all ranks take together.
#pragma once

#include <functional>
#include <type_traits>
#include <vector>

#include "expertway/options.hpp"

namespace expertway {

template <class T>
std::vector<T> gather(const Group& group, const T& mine) {
  static_assert(std::is_trivially_copyable_v<T>);
  std::vector<T> everyones(group.size, mine);
  if (group.size > 1) group.all_gather(&mine, everyones.data(), sizeof(T));
  return everyones;
}

/// Runs `step`, then meets the other ranks. If it threw on any rank, all throw an `Error` that names that rank.
void together(const Group& group, const std::function<void()>& step);

}  // namespace expertway
