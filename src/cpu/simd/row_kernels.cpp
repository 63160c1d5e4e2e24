// Compiled once for each instruction set, by cmake/simd.cmake.
#include "cpu/simd/row_kernels.hpp"

#include <array>

#include "cpu/simd/casts.hpp"
#include "cpu/simd/stream.hpp"

namespace expertway::cpu {
namespace EXPERTWAY_INSTRUCTION_SET {
namespace {

constexpr size_t kSumPairs = 4;  // Enough to hide the latency of an FMA, and few enough to stay in registers.
constexpr size_t kLineBytes = 64;
constexpr size_t kPrefetchBytes = 1024;  // The hardware's own prefetcher stops at the end of each page.

template <size_t kPairs>
using Sums = std::array<Pair, kPairs>;

/// `Type` is that of the row.
template <class Type, size_t kPairs>
void add_block(Sums<kPairs>& sums, const std::byte* row, float weight, size_t first, size_t count) {
  const Floats weights = splat(weight);
  for (size_t line = 0; line < kPairs * sizeof(typename Type::Stored); line += kLineBytes) {
    __builtin_prefetch(row + (first * kElementBytes<Type>)+kPrefetchBytes + line);
  }
  read_block<Type, kPairs>(row, first, count, [&](size_t p, const Pair& values) {
    sums[p] = {fma(values[0], weights, sums[p][0]), fma(values[1], weights, sums[p][1])};
  });
}

template <class Type, size_t kPairs>
void store_block(std::byte* to, const Sums<kPairs>& sums, size_t first, size_t count, bool streams) {
  std::array<typename Type::Stored, kPairs> rounded;
#pragma GCC unroll 16
  for (size_t p = 0; p < kPairs; ++p) rounded[p] = Type::narrow(sums[p]);

  to += first * kElementBytes<Type>;
  if (streams && count == kPairs * kPairElements) {
    stream(to, reinterpret_cast<const std::byte*>(rounded.data()), sizeof(rounded));
  } else {
    std::memcpy(to, rounded.data(), count * kElementBytes<Type>);
  }
}

// `flatten` also keeps this build's copies of shared inline functions away from the linker.
[[gnu::flatten]] void sum(std::byte* to, std::span<const WeightedRow> terms, DType dtype, size_t elements,
                          bool bypass_cache) {
  const bool streams = bypass_cache && bytes_until_streamable(to) == 0;
  for_blocks<kSumPairs * kPairElements>(dtype, elements, [&]<class Type>(Type, size_t first, size_t count) {
    Sums<kSumPairs> sums{};
    for (const WeightedRow& term : terms) add_block<Type>(sums, term.row, term.weight, first, count);
    store_block<Type>(to, sums, first, count, streams);
  });
}

[[gnu::flatten]] void sum_fp8(std::byte* to, std::byte* to_scales, std::span<const WeightedRow> terms, DType dtype,
                              size_t elements, bool bypass_cache) {
  const bool streams = bypass_cache && bytes_until_streamable(to) == 0;
  for_blocks<Fp8::kGroup>(dtype, elements, [&]<class Type>(Type, size_t first, size_t count) {
    Sums<kGroupPairs> sums{};
    for (const WeightedRow& term : terms) {
      if (term.scales == nullptr) {
        add_block<Type>(sums, term.row, term.weight, first, count);
      } else {
        const auto scale = power_of_two<float>(static_cast<uint32_t>(term.scales[first / Fp8::kGroup]));
        add_block<E4m3<Type>>(sums, term.row, scale * term.weight, first, count);
      }
    }
    if (to_scales == nullptr) return store_block<Type>(to, sums, first, count, streams);
    cast_group<Type>({kSlotScales}, to, to_scales, first, count, [&](const auto& use) {
#pragma GCC unroll 16
      for (size_t p = 0; p < kGroupPairs; ++p) use(p, sums[p]);
    });
  });
}

[[gnu::flatten]] void cast(std::byte* to, std::byte* scales, const std::byte* from, DType dtype, size_t elements,
                           const Cast& how) {
  if (how.quantize == Quantize::kNvfp4) {
    if (how.scale_format == ScaleFormat::kUe8m0) return cast_blocks(Nvfp4Ue8m0{}, to, scales, from, dtype, elements);
    return cast_blocks(Nvfp4(how.global_scale), to, scales, from, dtype, elements);
  }
  if (how.quantize == Quantize::kMxfp8) return cast_blocks(Mxfp8{}, to, scales, from, dtype, elements);
  const Fp8 format{how.scale_format};
  for_blocks<Fp8::kGroup>(dtype, elements, [&]<class Type>(Type, size_t first, size_t count) {
    cast_group<Type>(format, to, scales, first, count,
                     [&](const auto& use) { read_block<Type, kGroupPairs>(from, first, count, use); });
  });
}

}  // namespace
}  // namespace EXPERTWAY_INSTRUCTION_SET

#ifdef __AVX512F__
constinit const RowKernels kAvx512RowKernels{"avx512", avx512::sum, avx512::sum_fp8, avx512::cast};
#elif defined(__AVX2__)
constinit const RowKernels kAvx2RowKernels{"avx2", avx2::sum, avx2::sum_fp8, avx2::cast};
#else
constinit const RowKernels kBaselineRowKernels{"baseline", baseline::sum, baseline::sum_fp8, baseline::cast};
#endif

}  // namespace expertway::cpu
