#pragma once

#include <chrono>
#include <cstdint>
#include <thread>

namespace expertway::cpu {

/// One turn of a wait. It spins briefly, then yields, then sleeps, since ranks can outnumber cores.
/// Returns whether the spinning is over.
inline bool back_off(uint32_t turns) {
  constexpr uint32_t kSpins = 256;
  constexpr uint32_t kYields = 4096;
  if (turns < kSpins) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
    return false;
  }
  if (turns < kYields) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return true;
}

}  // namespace expertway::cpu
