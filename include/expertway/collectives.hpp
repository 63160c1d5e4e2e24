#pragma once

#include <span>

#include "expertway/peers.hpp"

namespace expertway {

/// Collectives over batches of contiguous tensors, which lie at the same places in every rank's `storage`.
/// Slice r of a tensor is the r-th of as many equal parts as there are ranks.
class Collectives : public Peers {
 public:
  Collectives(const Group& group, const PeerConfig& config, int64_t storage_bytes);

  /// uint8 [storage bytes], which begins as zeros. It keeps its memory alive.
  [[nodiscard]] Tensor storage() const;
  /// Later work on `stream` starts once every rank has reached its barrier.
  void barrier(Stream stream = nullptr);

  /// Slice r of each tensor becomes rank r's. Given `sources`, which may be anywhere, this rank's slices come from
  /// them.
  void all_gather(std::span<const Tensor> tensors, std::span<const Tensor> sources = {}, Stream stream = nullptr);
  /// This rank's slice of each tensor becomes the sum over the ranks, each term times `scale`. The rest stays.
  /// The tensors are all float32, all bfloat16 or all float16.
  void reduce_scatter(std::span<const Tensor> tensors, float scale = 1, Stream stream = nullptr);
  /// The same for the whole of each tensor, of any length. All ranks get the same bits.
  void all_reduce(std::span<const Tensor> tensors, float scale = 1, Stream stream = nullptr);
};

}  // namespace expertway
