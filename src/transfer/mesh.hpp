// The host's state behind a pipeline, tables, collectives or replicas: an engine for its device, links and failures,
// and the memory that its node shares. The engine's own lanes and calls are not used.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/collective.hpp"
#include "core/engine.hpp"
#include "expertway/peers.hpp"
#include "transfer/call.hpp"

namespace expertway {

struct MeshNeeds {
  Task task = Task::kMeet;
  std::vector<Setting> settings{};  // That ranks must agree on.
  Mode mode = Mode::kRelay;
  int64_t storage_bytes = 0;
  bool storage_on_host = false;
  int64_t least_slot_bytes = 0;

  /// Pipes that hold whole tensors, also within a node. Otherwise tensors stream, and only between nodes.
  struct Pairs {
    RankSet peers;
    int depth;
    int64_t bytes;
  };
  std::optional<Pairs> pairs{};
};

class Mesh {
 public:
  /// Collective. `needs` may throw, which then happens on all ranks.
  Mesh(const Group& group, const PeerConfig& config, const std::function<MeshNeeds()>& needs);

  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] Device device() const { return engine_->config().device; }
  [[nodiscard]] bool crosses() const { return engine_->network() != nullptr; }
  [[nodiscard]] const MeshLayout& layout() const { return layout_; }
  [[nodiscard]] bool linked(int peer) const { return peers_.contains(peer); }

  /// Of the node's ranks.
  [[nodiscard]] const Windows& storages() const { return storages_; }
  [[nodiscard]] Tensor storage() const;

  /// As many as are worth starting for that many bytes.
  [[nodiscard]] int channels_for(int64_t bytes) const;

  /// Fills in what every call has, for one that moves `bytes`. Throws if an earlier call has failed.
  [[nodiscard]] Crossed<TransferCall> prepare(CallKind kind, int64_t bytes) const;
  /// While the engine is locked.
  void launch(Crossed<TransferCall>& call, Stream stream) const;
  void barrier(Stream stream) const;

 private:
  void allocate(const Group& group, const MeshNeeds& needs, int rings);

  // These outlast the engine, whose last kernels may still be using them.
  Windows shared_;
  Windows storages_;
  std::unique_ptr<Engine> engine_;
  Task task_ = Task::kMeet;
  MeshLayout layout_;
  RankSet peers_;
  int seat_ = 0;
  int64_t storage_bytes_ = 0;
  Device storage_device_ = kCpu;
};

}  // namespace expertway
