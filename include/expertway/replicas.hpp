#pragma once

#include <span>

#include "expertway/peers.hpp"

namespace expertway {

inline constexpr int kMaxReplicas = 8192;  ///< Slots, over all ranks.

struct ReplicasConfig {
  int64_t storage_bytes = 0;
  bool within_node = false;  ///< Each node is a group of its own, whose ranks are numbered from zero.
};

/// Keeps copies of experts in other ranks' spare slots.
///
/// `mapping` is int32 [ranks, slots], the same on all ranks and read on the device: the expert in each slot, or -1.
/// Each of `replicas` is contiguous [slots, any], at the same place in every rank's `storage`. Its partner in
/// `originals` is contiguous [local experts, any] with rows of as many bytes, anywhere. Ranks own the experts of
/// `expert_range`. Zero `experts` means that all ranks have as many as this one.
class Replicas : public Peers {
 public:
  Replicas(const Group& group, const PeerConfig& config, const ReplicasConfig& replicas);

  /// uint8 [storage bytes], which begins as zeros. It keeps its memory alive.
  [[nodiscard]] Tensor storage() const;

  /// Fills each slot that has an expert from that expert's row.
  void copy_weights(std::span<const Tensor> replicas, std::span<const Tensor> originals, const Tensor& mapping,
                    int experts = 0, Stream stream = nullptr);
  /// Adds each such slot to its expert's row, in the order of slots and then of ranks, rounding each time.
  /// The tensors are all float32, all bfloat16 or all float16.
  void add_gradients(std::span<const Tensor> replicas, std::span<const Tensor> originals, const Tensor& mapping,
                     int experts = 0, Stream stream = nullptr);
};

}  // namespace expertway
