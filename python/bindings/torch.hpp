// PyTorch tensors through their Python interface, so that one build works with any version of torch.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

#include "expertway/tensor.hpp"

namespace expertway::python {

namespace nb = nanobind;

/// What to do with a tensor whose strides the library does not take.
enum class Strides : uint8_t {
  kKeep,        // Outputs, and inputs that may have any.
  kDenseRows,   // Copy unless the last stride is 1.
  kContiguous,  // Copy unless it is contiguous.
};

/// Call once, before the rest.
void import_torch();

/// None gives an absent tensor. The result keeps the Python tensor alive.
Tensor from_python(nb::handle tensor, std::string_view name, Strides strides);
/// For weights: also converts other floating-point types.
Tensor floats_from_python(nb::handle tensor, std::string_view name);

/// What is kept of a shape.
enum class Flatten : uint8_t { kAll, kRows };

/// For a contiguous tensor of any dimensions. A type that the library does not know counts as bytes.
Tensor flat_from_python(nb::handle tensor, std::string_view name, Flatten flatten);

/// The tensor came from `from_python` or `torch_allocator`, or is a view of such a one.
nb::object to_python(const Tensor& tensor);
/// The Python tensor that owns the memory.
nb::handle owner_of(const Tensor& tensor);

/// Allocates on torch's current stream. It takes the GIL itself.
Allocator torch_allocator(Device device);
Stream current_stream(Device device);

}  // namespace expertway::python
