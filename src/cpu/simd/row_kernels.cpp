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

// `flatten` also keeps this build's copies of shared inline functions away from the linker.
[[gnu::flatten]] void sum(std::byte* to, std::span<const WeightedRow> terms, DType dtype, size_t elements,
                          bool bypass_cache) {
  const bool streams = bypass_cache && bytes_until_streamable(to) == 0;
  for_blocks<kSumPairs * kPairElements>(dtype, elements, [&](auto type, size_t first, size_t count) {
    sum_block<decltype(type)>(to, terms, first, count, streams);
  });
}

[[gnu::flatten]] void cast(std::byte* to, std::byte* scales, const std::byte* from, DType dtype, size_t elements,
                           const Cast& how) {
  if (how.quantize == Quantize::kNvfp4) return cast_blocks(Nvfp4(how.global_scale), to, scales, from, dtype, elements);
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
constinit const RowKernels kAvx512RowKernels{"avx512", avx512::sum, avx512::cast};
#elif defined(__AVX2__)
constinit const RowKernels kAvx2RowKernels{"avx2", avx2::sum, avx2::cast};
#else
constinit const RowKernels kBaselineRowKernels{"baseline", baseline::sum, baseline::cast};
#endif

}  // namespace expertway::cpu
