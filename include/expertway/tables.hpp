#pragma once

#include "expertway/peers.hpp"

namespace expertway {

struct TablesConfig {
  std::vector<int64_t> entries;  ///< Per rank, for each table.
  int64_t row_bytes = 0;
  int scale_words = 0;   ///< 4-byte elements that go with each row.
  bool on_host = false;  ///< A GPU's shards are in pinned host memory.
};

/// Tables whose rows are sharded over the ranks: index i names entry `i % entries` of rank `i / entries`.
class Tables : public Peers {
 public:
  Tables(const Group& group, const PeerConfig& config, const TablesConfig& tables);

  /// This rank's shard, which begins as zeros: uint8 [entries, row bytes] and int32 [entries, scale words].
  /// To change it, write between two barriers.
  [[nodiscard]] Tensor rows(int table) const;
  [[nodiscard]] Tensor scales(int table) const;
  /// Later work on `stream` starts once every rank has reached its barrier.
  void barrier(Stream stream = nullptr);

  /// `indices` is int32 or int64 [tokens, columns]. `out` is contiguous, and gets a row for each.
  /// `out_scales` is [tokens, columns * scale words] with any strides, or absent.
  /// Within one node no other rank takes part. Across nodes all must call, each with any number of indices.
  void look_up(int table, const Tensor& indices, const Tensor& out, const Tensor& out_scales = {},
               Stream stream = nullptr);

 private:
  [[nodiscard]] int64_t offset_of(int table) const;

  TablesConfig config_;
};

}  // namespace expertway
