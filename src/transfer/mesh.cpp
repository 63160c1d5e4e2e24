#include "transfer/mesh.hpp"

#include <algorithm>

#include "core/trace.hpp"
#include "memory/node.hpp"

namespace expertway {
namespace {

constexpr int kStreamingDepth = 2;
constexpr int64_t kStreamingBytes = 2 << 20;  // Of one step of all channels.
constexpr int64_t kStepBytesInNode = 1 << 30;
constexpr int64_t kStorageAlignment = 4096;

/// Who has a pipe to whom.
class Wiring {
 public:
  Wiring(const Group& group, const std::vector<int>& nodes, const MeshNeeds& needs)
      : nodes_(nodes), peers_(group.size) {
    const std::vector<RankSet> listed = gather(group, needs.pairs ? needs.pairs->peers : RankSet());
    for (int rank = 0; rank < group.size; ++rank) {
      if (needs.pairs) {
        for (int peer = 0; peer < group.size; ++peer) {
          if (listed[rank].contains(peer) || listed[peer].contains(rank)) peers_[rank].insert(peer);
        }
      } else if (std::ranges::max(nodes) > 0) {
        const Topology topology = plan_topology(nodes, needs.mode, rank);
        for (const int peer : std::span(&topology.partners[0], topology.partner_count)) peers_[rank].insert(peer);
      }
    }
  }

  [[nodiscard]] const RankSet& peers(int rank) const { return peers_[rank]; }

  /// Which of the rank's rings is the peer's.
  [[nodiscard]] uint8_t ring(int rank, int peer) const {
    return static_cast<uint8_t>(rings_below(rank, peer, nodes_[rank] != nodes_[peer]));
  }

  /// Offsets are the same on all ranks, so each has room for as many as any needs.
  [[nodiscard]] int most_rings(bool remote) const {
    const auto ranks = static_cast<int>(peers_.size());
    int most = 0;
    for (int rank = 0; rank < ranks; ++rank) most = std::max(most, rings_below(rank, ranks, remote));
    return most;
  }

 private:
  [[nodiscard]] int rings_below(int rank, int end, bool remote) const {
    int rings = 0;
    for (int peer = 0; peer < end; ++peer) {
      if (peers_[rank].contains(peer) && (nodes_[rank] != nodes_[peer]) == remote) ++rings;
    }
    return rings;
  }

  std::vector<int> nodes_;
  std::vector<RankSet> peers_;
};

/// Each needs a counter of the network for every slot, and one for credits.
int most_crossing_channels(int depth) { return net::kLostCounter / (depth + 1); }

}  // namespace

Mesh::Mesh(const Group& group, const PeerConfig& config, const std::function<MeshNeeds()>& needs_of) {
  check_group(group);
  MeshNeeds needs;
  together(group, [&] {
    needs = needs_of();
    require(needs.storage_bytes >= 0 && needs.storage_bytes <= kMaxStorageBytes,
            "the storage has {} bytes; expected 0 to {}", needs.storage_bytes, kMaxStorageBytes);
  });
  needs.settings.insert(needs.settings.begin(),
                        {"the class (1 to 4: pipeline, tables, collectives, replicas)", static_cast<int>(needs.task)});
  needs.settings.push_back({"the bytes of storage", needs.storage_bytes});
  require_agreement(group, needs.settings);
  const Wiring wiring(group, find_nodes(group, config.device), needs);
  const int depth = needs.pairs ? needs.pairs->depth : kStreamingDepth;
  const int64_t message_bytes = needs.pairs ? needs.pairs->bytes : kStreamingBytes;

  // The channels are not known yet, so this allows for the most.
  const int most = most_crossing_channels(depth);
  const int64_t ring_bytes =
      depth * (std::max(message_bytes, most * needs.least_slot_bytes) + int64_t{2} * kLineBytes * most);
  const int64_t network_bytes = 2 * ring_bytes * wiring.most_rings(true);
  require(network_bytes <= kMostNetworkBytes,
          "{} links to other nodes, each for {} messages of {} bytes, need {} bytes on a rank; the limit is {}",
          wiring.most_rings(true), depth, message_bytes, network_bytes, kMostNetworkBytes);

  Config own;
  own.device = config.device;
  own.sms = config.sms;
  own.timeout_seconds = config.timeout_seconds;
  own.interrupted = config.interrupted;
  own.window_bytes = kLeastWindowBytes;
  own.mode = needs.mode;
  own.network_bytes = std::max(network_bytes, least_network_bytes(group.size));
  own.statistics = false;
  engine_ = std::make_unique<Engine>(group, own);

  task_ = needs.task;
  layout_.depth = depth;
  layout_.channels = crosses() ? std::min(engine_->sms(), most) : engine_->sms();
  if (needs.pairs) layout_.channels = channels_for(message_bytes);
  layout_.slot_bytes = std::max(Span::stripe_bytes(message_bytes, layout_.channels),
                                round_up<int64_t>(needs.least_slot_bytes, kLineBytes));
  peers_ = wiring.peers(group.rank);
  for (int peer = 0; peer < group.size; ++peer) {
    layout_.ring_here[peer] = wiring.ring(group.rank, peer);
    layout_.ring_there[peer] = wiring.ring(peer, group.rank);
  }
  allocate(group, needs, wiring.most_rings(false));
}

void Mesh::allocate(const Group& group, const MeshNeeds& needs, int rings) {
  static_assert(sizeof(Note) == sizeof(PipeCounts));
  layout_.row = round_up<int>(group.size, kLineBytes / sizeof(Note));
  const int64_t rows_bytes = static_cast<int64_t>(sizeof(Note)) * layout_.channels * layout_.row;
  layout_.notes = rows_bytes;
  layout_.rings = layout_.notes + 2 * rows_bytes;
  const int64_t rings_bytes = (kLineBytes + layout_.slot_bytes) * rings * layout_.channels * layout_.depth;
  layout_.storage = round_up(layout_.rings + rings_bytes, kStorageAlignment);

  Backend& backend = engine_->backend();
  const std::vector<int>& nodes = engine_->nodes();
  together(group, [&] { backend.prepare_transfers(task_, crosses()); });
  shared_ =
      backend.share_storage(group, nodes, layout_.storage + (needs.storage_on_host ? 0 : needs.storage_bytes), false);
  layout_.shared = shared_.base;
  layout_.stride = static_cast<int64_t>(shared_.stride);
  storages_ = needs.storage_on_host ? backend.share_storage(group, nodes, needs.storage_bytes, true)
                                    : Windows{shared_.base + layout_.storage, shared_.stride, shared_.mapping};
  seat_ = static_cast<int>(std::count(nodes.begin(), nodes.begin() + group.rank, nodes[group.rank]));
  storage_bytes_ = needs.storage_bytes;
  storage_device_ = needs.storage_on_host ? kCpu : device();
}

Tensor Mesh::storage() const {
  Tensor storage =
      Tensor::view(storages_.base + seat_ * storages_.stride, DType::kUInt8, storage_device_, {storage_bytes_});
  storage.owner = storages_.mapping;
  return storage;
}

int Mesh::channels_for(int64_t bytes) const {
  const int64_t worthwhile = divide_up<int64_t>(bytes, engine_->capabilities().most_channel_round_bytes);
  return static_cast<int>(std::clamp<int64_t>(worthwhile, 1, layout_.channels));
}

Crossed<TransferCall> Mesh::prepare(CallKind kind, int64_t bytes) const {
  Crossed<TransferCall> call;
  engine_->prepare(call, kind, 0);
  call.steps = kSend | kReceive;
  call.geometry.channels = Divisor::of(channels_for(bytes));
  call.task = task_;
  call.mesh = layout_;
  call.purpose = {kind, 0, bytes};
  call.outputs = bytes > kLargeOutputBytes ? Copy::kToLargeOutput : Copy::kToOutput;
  call.pieces = engine_->capabilities().streaming_pieces;
  call.step_bytes = crosses() ? layout_.slot_bytes : kStepBytesInNode;
  call.reserve(call.terms, std::max(engine_->ranks(), 2));
  return call;
}

void Mesh::launch(Crossed<TransferCall>& call, Stream stream) const {
  engine_->transfer(call, stream);
  // On the CPU the call has run by now.
  engine_->check();
}

void Mesh::barrier(Stream stream) const {
  const TraceRange range("barrier");
  const auto lock = engine_->lock();
  Crossed<TransferCall> call = prepare(CallKind::kMeeting, 0);
  call.task = Task::kMeet;
  launch(call, stream);
}

void Peers::check() const { mesh_->engine().check(); }

void Peers::synchronize(Stream stream) {
  const auto lock = mesh_->engine().lock();
  mesh_->engine().synchronize(stream);
  check();
}

int Peers::rank() const { return mesh_->engine().rank(); }
int Peers::size() const { return mesh_->engine().ranks(); }
int Peers::sms() const { return mesh_->layout().channels; }
const std::vector<int>& Peers::nodes() const { return mesh_->engine().nodes(); }

}  // namespace expertway
