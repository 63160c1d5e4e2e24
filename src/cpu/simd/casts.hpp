// Casts to the formats of core/formats.hpp.
#pragma once

#include "cpu/simd/blocks.hpp"

namespace expertway::cpu::EXPERTWAY_INSTRUCTION_SET {

inline constexpr size_t kGroupPairs = Fp8::kGroup / kPairElements;

/// `read(use)` calls `use(pair's index, pair)` for the group that begins at element `first`.
template <class Type, class Read>
void cast_group(Fp8 format, std::byte* to, std::byte* scales, size_t first, size_t count, const Read& read) {
  Pair largest{};  // `larger` keeps its first argument if the second is NaN.
  read([&](size_t, const Pair& values) {
    for (size_t i = 0; i < 2; ++i) largest[i] = larger(largest[i], bits_as<Floats>(magnitude_bits(values[i])));
  });
  const Floats by_lane = larger(largest[0], largest[1]);
  float amax = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) amax = larger(amax, by_lane[lane]);

  const Fp8::Scale scale = format.scale_of(amax);
  format.store(scale, scales, static_cast<int>(first / Fp8::kGroup));
  std::array<decltype(Type::in_row_order(Ints{}, Ints{})), kGroupPairs> cast;
  read([&](size_t p, const Pair& values) {
    cast[p] = Type::in_row_order(to_e4m3(values[0] * scale.factor), to_e4m3(values[1] * scale.factor));
  });
  std::memcpy(to + first, cast.data(), count);
}

/// From a block's magnitudes, in the row's order, to the largest of each group. Each step halves their number.
template <size_t kCount>
Ints fold(const std::array<Ints, kCount>& sizes) {
  if constexpr (kCount == 1) {
    return sizes[0];
  } else {
    std::array<Ints, kCount / 2> fewer;
#pragma GCC unroll 8
    for (size_t i = 0; i < kCount / 2; ++i) {
      const Ints low = sizes[2 * i];
      const Ints high = sizes[(2 * i) + 1];
      // While a group has several vectors, the order within it does not matter.
      fewer[i] = kCount > kLanes ? larger(low, high) : larger(every_other<0>(low, high), every_other<1>(low, high));
    }
    return fold(fewer);
  }
}

/// The step before `fold`. As integers, NaN is the largest magnitude, which only NVFP4 wants.
template <class Type, class Format>
Ints fold_pair(const Pair& values) {
  std::array sizes{magnitude_bits(values[0]), magnitude_bits(values[1])};
  if constexpr (kPairElements > Format::kGroup) sizes = Type::even_and_odd(sizes[0], sizes[1]);
  if constexpr (FourBit<Format>) return larger(sizes[0], sizes[1]);
  return bits_as<Ints>(larger(larger(Floats{}, bits_as<Floats>(sizes[0])), bits_as<Floats>(sizes[1])));
}

/// The factor of each element of a block's pair `p`, from that of each group.
template <class Type, class Format>
Pair factors_of(const std::array<float, kLanes>& factors, size_t p) {
  const size_t group = p * kPairElements / Format::kGroup;
  const Floats first = splat(factors[group]);
  if constexpr (kPairElements <= Format::kGroup) return {first, first};
  static_assert(kPairElements <= 2 * Format::kGroup);
  return Type::by_halves(first, splat(factors[group + 1]));
}

template <class Type>
auto encode(Mxfp8 /*format*/, const Pair& values, const Pair& factors) {
  return Type::in_row_order(to_e4m3(values[0] * factors[0]), to_e4m3(values[1] * factors[1]));
}

template <class Type>
Bytes encode(FourBit auto /*format*/, const Pair& values, const Pair& factors) {
  const auto code = [&](size_t i) {
    const Ints size = e2m1_magnitude<Ints>(bits_as<Floats>(magnitude_bits(values[i])) * factors[i]);
    return factors[i] > 0 ? size | ((bits_as<Ints>(values[i]) >> 28) & 8) : Ints{};
  };
  const auto [even, odd] = Type::even_and_odd(code(0), code(1));
  return to_bytes(even | (odd << 4));
}

/// A block has a group for each lane, so that its scales are one vector.
template <class Format>
void cast_blocks(Format format, std::byte* to, std::byte* scales, const std::byte* from, DType dtype, size_t elements) {
  constexpr size_t kPairs = Format::kGroup / 2;
  for_blocks<kPairs * kPairElements>(dtype, elements, [&]<class Type>(Type, size_t first, size_t count) {
    std::array<Ints, kPairs> sizes;
    read_block<Type, kPairs>(from, first, count,
                             [&](size_t p, const Pair& values) { sizes[p] = fold_pair<Type, Format>(values); });
    const auto scale = format.template scale_of<Ints>(bits_as<Floats>(fold(sizes)));
    const Bytes codes = to_bytes(scale.code);
    std::memcpy(scales + (first / Format::kGroup), &codes, divide_up<size_t>(count, Format::kGroup));

    const auto factors = bits_as<std::array<float, kLanes>>(scale.factor);
    std::array<decltype(encode<Type>(format, Pair{}, Pair{})), kPairs> cast;
    read_block<Type, kPairs>(from, first, count, [&](size_t p, const Pair& values) {
      cast[p] = encode<Type>(format, values, factors_of<Type, Format>(factors, p));
    });
    std::memcpy(to + (first / Format::kPerByte), cast.data(), count / Format::kPerByte);
  });
}

}  // namespace expertway::cpu::EXPERTWAY_INSTRUCTION_SET
