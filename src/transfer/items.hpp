// A batch of a caller's tensors, checked and handed to as many launches as it needs.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "transfer/mesh.hpp"

namespace expertway {

class Items {
 public:
  explicit Items(const Mesh& mesh) : mesh_(mesh), storage_(mesh.storage()) {}

  /// Checks a tensor that may be anywhere on the device, and returns its bytes.
  int64_t admit(std::string_view name, size_t index, const Tensor& tensor);
  /// The same for one that must be in the storage. Returns its place there.
  Span admit_stored(std::string_view name, size_t index, const Tensor& tensor);
  /// For sums: the tensors admitted so far must be of one type that can be added.
  [[nodiscard]] DType summed_type() const;

  /// `own_bytes` is the length of `item.own`.
  void add(const Item& item, int64_t own_bytes);
  /// Throws if two tensors overlap, unless both are only read.
  void require_apart(bool writes_own) const;

  [[nodiscard]] std::span<const Item> all() const { return items_; }
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] uint32_t digest() const { return digest_; }

  void launch(Crossed<TransferCall>& call, Stream stream) const;

 private:
  const Mesh& mesh_;
  Tensor storage_;
  std::vector<Item> items_;
  std::vector<int64_t> own_bytes_;
  std::vector<DType> dtypes_;
  int64_t bytes_ = 0;
  uint32_t digest_ = 0;
};

/// Whether the aligned kernels can move it.
bool is_aligned(const Item& item);

}  // namespace expertway
