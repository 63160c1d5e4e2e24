#include "expertway/pipeline.hpp"

#include "core/argument.hpp"
#include "core/trace.hpp"
#include "transfer/items.hpp"

namespace expertway {
namespace {

void require_peer(int peer, int rank, int ranks) {
  require(peer >= 0 && peer < ranks && peer != rank, "peer is {}; expected 0 to {}, other than this rank ({})", peer,
          ranks - 1, rank);
}

MeshNeeds needs_of(const Group& group, const PipelineConfig& config) {
  constexpr int64_t kMostBytes = kMaxStorageBytes / kMaxInFlight;
  require(config.max_bytes >= 1 && config.max_bytes <= kMostBytes, "max_bytes is {}; expected 1 to {}",
          config.max_bytes, kMostBytes);
  require(config.in_flight >= 1 && config.in_flight <= kMaxInFlight, "in_flight is {}; expected 1 to {}",
          config.in_flight, kMaxInFlight);
  RankSet peers;
  if (config.peers) {
    for (const int peer : *config.peers) {
      require_peer(peer, group.rank, group.size);
      peers.insert(peer);
    }
  } else {
    for (int peer = 0; peer < group.size; ++peer) {
      if (peer != group.rank) peers.insert(peer);
    }
  }
  return {.task = Task::kPassOn,
          .settings = {{"max_bytes", config.max_bytes}, {"in_flight", config.in_flight}},
          .mode = Mode::kDirect,
          .pairs = {{peers, config.in_flight, config.max_bytes}}};
}

}  // namespace

Pipeline::Pipeline(const Group& group, const PeerConfig& config, const PipelineConfig& pipeline)
    : Peers(std::make_shared<Mesh>(group, config, [&] { return needs_of(group, pipeline); })),
      max_bytes_(pipeline.max_bytes) {}

void Pipeline::send(const Tensor& tensor, int peer, Stream stream) { pass_on(tensor, peer, false, stream); }
void Pipeline::receive(const Tensor& out, int peer, Stream stream) { pass_on(out, peer, true, stream); }

void Pipeline::pass_on(const Tensor& tensor, int peer, bool receives, Stream stream) {
  const TraceRange range(receives ? "receive" : "send");
  const std::string_view name = receives ? "out" : "tensor";
  Argument(name, tensor, mesh().device()).contiguous();
  const int64_t bytes = tensor.extent_bytes();
  require(bytes <= max_bytes_, "{} has {} bytes, but max_bytes is {}", name, bytes, max_bytes_);
  require_peer(peer, rank(), size());
  require(mesh().linked(peer), "peer is {}, but neither it nor rank {} has the other among its peers", peer, rank());

  const auto lock = mesh().engine().lock();
  Crossed<TransferCall> call = mesh().prepare(receives ? CallKind::kPipelineReceive : CallKind::kPipelineSend, bytes);
  call.purpose.kind = CallKind::kPipelineSend;
  call.steps = receives ? kReceive : kSend;
  const auto needed = static_cast<int>(divide_up(bytes, call.mesh.slot_bytes));
  call.geometry.channels = Divisor::of(std::max(call.geometry.channels.value, needed));
  call.peer = peer;
  call.items[0] = {{0, 0}, bytes, tensor.as<std::byte>()};
  call.aligned = is_aligned(call.items[0]);
  mesh().launch(call, stream);
}

}  // namespace expertway
