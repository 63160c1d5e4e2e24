// A row as blocks of a constant length, so that loops over a block's vectors unroll.
#pragma once

#include "cpu/simd/narrow_floats.hpp"
#include "expertway/tensor.hpp"

namespace expertway::cpu::EXPERTWAY_INSTRUCTION_SET {

template <class Type>
constexpr size_t kElementBytes = sizeof(typename Type::Stored) / kPairElements;

/// Calls `use(pair's index, pair)` for `count` elements of a row, padded with zeros to `kPairs` pairs.
template <class Type, size_t kPairs, class Use>
void read_block(const std::byte* row, size_t first, size_t count, const Use& use) {
  const std::byte* from = row + (first * kElementBytes<Type>);
  std::array<std::byte, kPairs * sizeof(typename Type::Stored)> padded;
  if (count < kPairs * kPairElements) {
    padded = {};
    std::memcpy(padded.data(), from, count * kElementBytes<Type>);
    from = padded.data();
  }
#pragma GCC unroll 16
  for (size_t p = 0; p < kPairs; ++p) {
    typename Type::Stored stored;
    for (auto& vector : stored) {
      vector = load_unaligned<typename Type::Stored::value_type>(from);
      from += sizeof(vector);
    }
    use(p, Type::widen(stored));
  }
}

/// Calls `visit(type, first, count)` for each block. Whole blocks have a call of their own, with a constant count.
template <size_t kBlock, class Visitor>
void for_blocks(DType dtype, size_t elements, const Visitor& visit) {
  const auto visit_all = [&](auto type) {
    const size_t rest = elements % kBlock;
    for (size_t first = 0; first < elements - rest; first += kBlock) visit(type, first, kBlock);
    if (rest > 0) visit(type, elements - rest, rest);
  };
  if (dtype == DType::kBFloat16) {
    visit_all(BFloat16{});
  } else if (dtype == DType::kFloat16) {
    visit_all(Float16{});
  } else {
    visit_all(Float32{});
  }
}

}  // namespace expertway::cpu::EXPERTWAY_INSTRUCTION_SET
