// In a program with backend.cpp, CPU exchanges run each channel on a simulated thread block.
#pragma once

#include <cstdint>

namespace expertway::test::block {

enum class Shape : uint8_t {
  kSmall,  // 6 warps of 4 lanes. It is quick, and even a small batch takes every warp, and several turns of each loop.
  kGpu,
};

struct Settings {
  Shape shape = Shape::kSmall;
  uint32_t seed = 0;
  int slow_rank = -1;
};

/// For all exchanges. They may be changed while there are none.
inline Settings settings;

}  // namespace expertway::test::block
