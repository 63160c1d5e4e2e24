// Checks on the tensors that a caller passes. Each error names the argument and the value.
#pragma once

#include <initializer_list>
#include <span>
#include <string_view>

#include "core/records.hpp"
#include "expertway/tensor.hpp"

namespace expertway {

class Argument {
 public:
  static constexpr int64_t kAny = -1;

  /// The tensor must be given, and on `device`.
  Argument(std::string_view name, const Tensor& tensor, Device device);

  const Argument& dtype(std::initializer_list<DType> allowed) const;
  /// `meaning` names the dimensions, such as "[tokens, hidden]".
  const Argument& shape(std::string_view meaning, std::initializer_list<int64_t> expected) const;
  const Argument& contiguous() const;
  /// Each row's elements are adjacent.
  const Argument& dense_rows() const;
  /// For an output: no two elements share memory.
  const Argument& writable() const;

 private:
  std::string_view name_;
  const Tensor& tensor_;
};

/// In bytes if `unit` is the element's size. A 3-D tensor's rows are numbered as if each slab had `slab_rows`.
RowStrides row_strides(const Tensor& tensor, int64_t slab_rows, int unit);

/// Whether every row starts and ends on a multiple of 16 bytes. An absent or empty tensor's do.
bool rows_aligned(const Tensor& tensor);

}  // namespace expertway
