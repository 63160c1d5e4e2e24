#include "core/argument.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <string>
#include <vector>

#include "core/require.hpp"

namespace expertway {
namespace {

std::string device_name(Device device) { return device == kCpu ? "cpu" : fmt::format("cuda:{}", device); }

std::string list(const std::array<int64_t, Tensor::kMaxDims>& values, int dims) {
  return fmt::format("[{}]", fmt::join(std::span(values).first(dims), ", "));
}

[[noreturn]] void refuse_strides(std::string_view name, const Tensor& tensor, std::string_view need) {
  raise(ErrorCode::kInvalidArgument, "{} has shape {} and strides {}; {}", name, list(tensor.shape, tensor.dims),
        list(tensor.strides, tensor.dims), need);
}

}  // namespace

Argument::Argument(std::string_view name, const Tensor& tensor, Device device) : name_(name), tensor_(tensor) {
  require(tensor.dims >= 1 && tensor.dims <= Tensor::kMaxDims, "{} is missing", name);
  if (tensor.device != device) {
    raise(ErrorCode::kInvalidArgument, "{} is on {}, but the exchange is on {}", name, device_name(tensor.device),
          device_name(device));
  }
  for (int dim = 0; dim < tensor.dims; ++dim) {
    if (tensor.shape[dim] < 0 || tensor.strides[dim] < 0) refuse_strides(name, tensor, "none may be negative");
  }
  require(tensor.data != nullptr || tensor.extent_bytes() == 0, "{} has a null data pointer", name);
  require(reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0,
          "{} is at {}, which is not a multiple of its element size", name, tensor.data);
}

const Argument& Argument::dtype(std::initializer_list<DType> allowed) const {
  if (std::ranges::find(allowed, tensor_.dtype) != allowed.end()) return *this;
  std::vector<std::string_view> names(allowed.size());
  std::ranges::transform(allowed, names.begin(), name_of);
  raise(ErrorCode::kInvalidArgument, "{} has dtype {}; expected {}", name_, name_of(tensor_.dtype),
        fmt::join(names, " or "));
}

const Argument& Argument::shape(std::string_view meaning, std::initializer_list<int64_t> expected) const {
  const auto fits = [](int64_t wanted, int64_t size) { return wanted == kAny || wanted == size; };
  if (std::ranges::equal(expected, std::span(tensor_.shape).first(tensor_.dims), fits)) return *this;
  std::vector<std::string> sizes(expected.size());
  std::ranges::transform(expected, sizes.begin(),
                         [](int64_t size) { return size == kAny ? "any" : std::to_string(size); });
  raise(ErrorCode::kInvalidArgument, "{} has shape {}; expected {} = [{}]", name_, list(tensor_.shape, tensor_.dims),
        meaning, fmt::join(sizes, ", "));
}

const Argument& Argument::contiguous() const {
  int64_t stride = 1;
  for (int dim = tensor_.dims - 1; dim >= 0; --dim) {
    if (tensor_.shape[dim] > 1 && tensor_.strides[dim] != stride && tensor_.extent_bytes() > 0) {
      refuse_strides(name_, tensor_, "it must be contiguous");
    }
    stride *= tensor_.shape[dim];
  }
  return *this;
}

const Argument& Argument::dense_rows() const {
  const int last = tensor_.dims - 1;
  if (tensor_.shape[last] > 1 && tensor_.strides[last] != 1 && tensor_.extent_bytes() > 0) {
    refuse_strides(name_, tensor_, "its last stride must be 1");
  }
  return *this;
}

const Argument& Argument::writable() const {
  if (tensor_.extent_bytes() == 0) return *this;
  // Each dimension must step over everything that those with shorter strides reach.
  for (int dim = 0; dim < tensor_.dims; ++dim) {
    int64_t reach = 0;
    for (int other = 0; other < tensor_.dims; ++other) {
      if (other != dim && tensor_.strides[other] <= tensor_.strides[dim]) {
        reach += (tensor_.shape[other] - 1) * tensor_.strides[other];
      }
    }
    if (tensor_.shape[dim] > 1 && tensor_.strides[dim] <= reach) {
      refuse_strides(name_, tensor_, "an output's elements may not overlap");
    }
  }
  return *this;
}

RowStrides row_strides(const Tensor& tensor, int64_t slab_rows, int unit) {
  if (tensor.dims < 3) return {tensor.strides[0] * unit, 0};
  return {tensor.strides[1] * unit, (tensor.strides[0] - slab_rows * tensor.strides[1]) * unit};
}

bool rows_aligned(const Tensor& tensor) {
  if (tensor.extent_bytes() == 0) return true;
  const int size = size_of(tensor.dtype);
  auto bits = reinterpret_cast<uintptr_t>(tensor.data) | static_cast<uintptr_t>(tensor.shape[tensor.dims - 1] * size);
  for (int dim = 0; dim < tensor.dims - 1; ++dim) bits |= static_cast<uintptr_t>(tensor.strides[dim] * size);
  return bits % 16 == 0;
}

}  // namespace expertway
