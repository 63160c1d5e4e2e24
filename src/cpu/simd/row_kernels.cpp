// Compiled once for each instruction set, by cmake/simd.cmake.
#include "cpu/simd/row_kernels.hpp"

#include <array>

#include "core/fp8_scale.hpp"
#include "cpu/simd/narrow_floats.hpp"
#include "cpu/simd/stream.hpp"

namespace expertway::cpu {
namespace EXPERTWAY_INSTRUCTION_SET {
namespace {

constexpr size_t kSumPairs = 4;  // Enough to hide the latency of an FMA, and few enough to stay in registers.
constexpr size_t kLineBytes = 64;
constexpr size_t kPrefetchBytes = 1024;  // The hardware's own prefetcher stops at the end of each page.
constexpr size_t kGroupPairs = kScaleGroup / kPairElements;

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
#pragma GCC unroll 8
  for (size_t p = 0; p < kPairs; ++p) {
    typename Type::Stored stored;
    for (auto& vector : stored) {
      vector = load_unaligned<typename Type::Stored::value_type>(from);
      from += sizeof(vector);
    }
    use(p, Type::widen(stored));
  }
}

template <class Type>
void sum_block(std::byte* to, std::span<const WeightedRow> terms, size_t first, size_t count, bool streams) {
  std::array<Pair, kSumPairs> sums{};
  for (const WeightedRow& term : terms) {
    const Floats weight = splat(term.weight);
    for (size_t line = 0; line < kSumPairs * sizeof(typename Type::Stored); line += kLineBytes) {
      __builtin_prefetch(term.row + (first * kElementBytes<Type>)+kPrefetchBytes + line);
    }
    read_block<Type, kSumPairs>(term.row, first, count, [&](size_t p, const Pair& values) {
      sums[p] = {fma(values[0], weight, sums[p][0]), fma(values[1], weight, sums[p][1])};
    });
  }
  std::array<typename Type::Stored, kSumPairs> rounded;
#pragma GCC unroll 8
  for (size_t p = 0; p < kSumPairs; ++p) rounded[p] = Type::narrow(sums[p]);

  to += first * kElementBytes<Type>;
  if (streams && count == kSumPairs * kPairElements) {
    stream(to, reinterpret_cast<const std::byte*>(rounded.data()), sizeof(rounded));
  } else {
    std::memcpy(to, rounded.data(), count * kElementBytes<Type>);
  }
}

template <class Type>
void cast_group(std::byte* to, std::byte* scales, const std::byte* from, size_t first, size_t count,
                ScaleFormat format) {
  Pair largest{};  // `larger` keeps its first argument if the second is NaN.
  read_block<Type, kGroupPairs>(from, first, count, [&](size_t, const Pair& values) {
    for (size_t i = 0; i < 2; ++i) largest[i] = larger(largest[i], bits_as<Floats>(magnitude_bits(values[i])));
  });
  const Floats by_lane = larger(largest[0], largest[1]);
  float amax = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) amax = larger(amax, by_lane[lane]);

  const Fp8Scale scale = Fp8Scale::of(amax, format);
  scale.store(scales, static_cast<int>(first / kScaleGroup), format);
  std::array<decltype(Type::in_row_order(Ints{}, Ints{})), kGroupPairs> cast;
  read_block<Type, kGroupPairs>(from, first, count, [&](size_t p, const Pair& values) {
    cast[p] = Type::in_row_order(to_e4m3(values[0] * scale.factor), to_e4m3(values[1] * scale.factor));
  });
  std::memcpy(to + first, cast.data(), count);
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

// `flatten` also keeps this build's copies of shared inline functions away from the linker.
[[gnu::flatten]] void sum(std::byte* to, std::span<const WeightedRow> terms, DType dtype, size_t elements,
                          bool bypass_cache) {
  const bool streams = bypass_cache && bytes_until_streamable(to) == 0;
  for_blocks<kSumPairs * kPairElements>(dtype, elements, [&](auto type, size_t first, size_t count) {
    sum_block<decltype(type)>(to, terms, first, count, streams);
  });
}

[[gnu::flatten]] void cast(std::byte* to, std::byte* scales, const std::byte* from, DType dtype, size_t elements,
                           ScaleFormat format) {
  for_blocks<kScaleGroup>(dtype, elements, [&](auto type, size_t first, size_t count) {
    cast_group<decltype(type)>(to, scales, from, first, count, format);
  });
}

}  // namespace
}  // namespace EXPERTWAY_INSTRUCTION_SET

#ifdef __AVX512F__
constinit const RowKernels kAvx512RowKernels{"avx512", avx512::sum, avx512::cast};
#elif defined(__AVX2__)
constinit const RowKernels kAvx2RowKernels{"avx2", avx2::sum, avx2::cast};
#else
constinit const RowKernels kBaselineRowKernels{"baseline", baseline::sum, baseline::cast};
#endif

}  // namespace expertway::cpu
