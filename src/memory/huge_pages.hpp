#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "core/portable.hpp"
#include "expertway/tensor.hpp"

namespace expertway {

/// For a large new output that will be written throughout: on the CPU its page faults would cost more than its rows.
/// It is only advice, so a refusal does not matter.
inline void prefer_huge_pages(const Tensor& output) {
  constexpr int64_t kHugePageBytes = 2 << 20;
  const auto address = bits_as<int64_t>(output.data);
  const int64_t skipped = round_up(address, kHugePageBytes) - address;
  const int64_t pages = (output.extent_bytes() - skipped) / kHugePageBytes;
  if (output.device != kCpu || pages <= 0) return;
  madvise(output.as<std::byte>() + skipped, pages * kHugePageBytes, MADV_HUGEPAGE);
}

}  // namespace expertway
