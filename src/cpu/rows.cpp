// Chooses among the builds in simd/. An ifunc would do that too, but it runs before ThreadSanitizer has started.
#include "cpu/rows.hpp"

#include <cstring>

#include "core/portable.hpp"
#include "cpu/simd/row_kernels.hpp"
#include "cpu/simd/stream.hpp"

namespace expertway::cpu {
namespace {

const RowKernels& fastest() {
  static const RowKernels kernels = supported_row_kernels().front();
  return kernels;
}

}  // namespace

std::vector<RowKernels> supported_row_kernels() {
  std::vector<RowKernels> kernels;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) kernels.push_back(kAvx512RowKernels);
  // F16C is older than AVX2, and every processor with the one has the other.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) kernels.push_back(kAvx2RowKernels);
#endif
  kernels.push_back(kBaselineRowKernels);
  return kernels;
}

void copy_row(std::byte* to, const std::byte* from, size_t bytes, bool bypass_cache) {
  const size_t head = bypass_cache ? smaller(bytes, bytes_until_streamable(to)) : bytes;
  const size_t tail = (bytes - head) % kStreamBytes;
  if (head > 0) std::memcpy(to, from, head);
  stream(to + head, from + head, bytes - head - tail);
  if (tail > 0) std::memcpy(to + bytes - tail, from + bytes - tail, tail);
}

void sum_rows(std::byte* to, std::span<const WeightedRow> terms, DType dtype, size_t elements, bool bypass_cache) {
  fastest().sum(to, terms, dtype, elements, bypass_cache);
}

void sum_fp8_rows(std::byte* to, std::byte* to_scales, std::span<const WeightedRow> terms, DType dtype, size_t elements,
                  bool bypass_cache) {
  fastest().sum_fp8(to, to_scales, terms, dtype, elements, bypass_cache);
}

void cast_row(std::byte* to, std::byte* scales, const std::byte* from, DType dtype, size_t elements, const Cast& how) {
  fastest().cast(to, scales, from, dtype, elements, how);
}

void finish_stores() { finish_streams(); }

}  // namespace expertway::cpu
