#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string_view>

namespace expertway {

enum class DType : uint8_t {
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,
  kFloat8E5M2,
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kInt32,
  kUInt32,
  kInt64,
};
inline constexpr int kDTypeCount = static_cast<int>(DType::kInt64) + 1;

int size_of(DType dtype);
/// PyTorch's name for the type, such as "bfloat16".
std::string_view name_of(DType dtype);

/// A CUDA device's ordinal, or the CPU.
using Device = int;
inline constexpr Device kCpu = -1;

/// A `cudaStream_t`. Null is the default stream. The CPU ignores it.
using Stream = void*;

/// A strided view of up to three dimensions. A default-constructed one stands for "not given".
struct Tensor {
  static constexpr int kMaxDims = 3;

  void* data = nullptr;
  DType dtype = DType::kUInt8;
  Device device = kCpu;
  int dims = 0;
  std::array<int64_t, kMaxDims> shape{};
  std::array<int64_t, kMaxDims> strides{};  ///< In elements.
  std::shared_ptr<void> owner;              ///< Keeps the memory alive. May be null for the caller's own memory.

  /// A contiguous view of memory that the caller owns.
  static Tensor view(const void* data, DType dtype, Device device, std::initializer_list<int64_t> shape);

  explicit operator bool() const { return dims > 0; }
  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data);
  }
  /// Bytes from the first element to the end of the last.
  [[nodiscard]] int64_t extent_bytes() const;
};

/// Sets `data` (aligned to 16 bytes) and `owner` of a tensor whose other fields are filled in, for use on `stream`.
using Allocator = std::function<void(Tensor& tensor, Stream stream)>;

}  // namespace expertway
