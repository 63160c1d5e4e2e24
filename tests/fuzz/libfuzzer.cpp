#include "target.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  expertway::fuzz::try_input(expertway::fuzz::Input({data, size}));
  return 0;
}
