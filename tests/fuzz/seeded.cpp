// Runs a target as an ordinary test, with any compiler.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "target.hpp"

namespace expertway::fuzz {
namespace {

TEST(Fuzz, SeededInputsBreakNoRule) {
  constexpr int kInputs = 4000;
  int accepted = 0;
  for (int seed = 0; seed < kInputs; ++seed) {
    std::mt19937 generator(seed);
    std::vector<uint8_t> bytes(generator() % 400);
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(generator());
    ASSERT_NO_THROW(accepted += try_input(Input(bytes))) << "with seed " << seed;
  }
  // A target whose inputs nearly all end alike would show little.
  EXPECT_GT(accepted, kInputs / 10);
  EXPECT_LT(accepted, kInputs - kInputs / 10);
}

}  // namespace
}  // namespace expertway::fuzz
