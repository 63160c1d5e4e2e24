#include "expertway/tensor.hpp"

#include <algorithm>

#include "core/require.hpp"

namespace expertway {
namespace {

struct DTypeInfo {
  std::string_view name;
  int size;
};

constexpr std::array<DTypeInfo, kDTypeCount> kDTypes{{{"bfloat16", 2},
                                                      {"float16", 2},
                                                      {"float32", 4},
                                                      {"float64", 8},
                                                      {"float8_e4m3fn", 1},
                                                      {"float8_e5m2", 1},
                                                      {"bool", 1},
                                                      {"int8", 1},
                                                      {"uint8", 1},
                                                      {"int16", 2},
                                                      {"int32", 4},
                                                      {"uint32", 4},
                                                      {"int64", 8}}};

}  // namespace

int size_of(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).size; }
std::string_view name_of(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).name; }

Tensor Tensor::view(const void* data, DType dtype, Device device, std::initializer_list<int64_t> shape) {
  require(shape.size() >= 1 && shape.size() <= kMaxDims, "a tensor has {} dimensions; expected 1 to {}", shape.size(),
          kMaxDims);
  Tensor tensor;
  tensor.data = const_cast<void*>(data);  // NOLINT(*-const-cast): inputs are only read.
  tensor.dtype = dtype;
  tensor.device = device;
  tensor.dims = static_cast<int>(shape.size());
  std::ranges::copy(shape, tensor.shape.begin());
  int64_t stride = 1;
  for (int dim = tensor.dims - 1; dim >= 0; --dim) {
    tensor.strides[dim] = stride;
    stride *= std::max<int64_t>(tensor.shape[dim], 1);
  }
  return tensor;
}

int64_t Tensor::extent_bytes() const {
  int64_t last = 0;
  for (int dim = 0; dim < dims; ++dim) {
    if (shape[dim] == 0) return 0;
    last += (shape[dim] - 1) * strides[dim];
  }
  return dims == 0 ? 0 : (last + 1) * size_of(dtype);
}

}  // namespace expertway
