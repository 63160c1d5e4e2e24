#include "expertway/replicas.hpp"

#include "core/argument.hpp"
#include "core/trace.hpp"
#include "memory/node.hpp"
#include "transfer/items.hpp"

namespace expertway {
namespace {

std::shared_ptr<Mesh> make_mesh(const Group& group, const PeerConfig& config, const ReplicasConfig& replicas) {
  std::shared_ptr<Mesh> mesh;
  const auto create = [&](const Group& members) {
    mesh = std::make_shared<Mesh>(members, config, [&] {
      return MeshNeeds{.task = Task::kReplicas, .mode = Mode::kDirect, .storage_bytes = replicas.storage_bytes};
    });
  };
  check_group(group);
  require_agreement(group, {{"within_node", replicas.within_node ? 1 : 0}});
  replicas.within_node ? within_node(group, find_nodes(group, config.device), create) : create(group);
  return mesh;
}

void transfer(const Mesh& mesh, CallKind kind, std::span<const Tensor> replicas, std::span<const Tensor> originals,
              const Tensor& mapping, int64_t experts, Stream stream) {
  const Engine& engine = mesh.engine();
  Argument("mapping", mapping, mesh.device())
      .dtype({DType::kInt32})
      .shape("[ranks, slots]", {engine.ranks(), Argument::kAny})
      .contiguous();
  const int64_t slots = mapping.shape[1];
  require(slots >= 1 && slots <= kMaxReplicas / engine.ranks(), "mapping has {} slots per rank; expected 1 to {}",
          slots, kMaxReplicas / engine.ranks());
  require(!replicas.empty() && replicas.size() == originals.size(),
          "there are {} replicas and {} originals; expected as many, and at least one", replicas.size(),
          originals.size());
  if (experts == 0) experts = originals[0].shape[0] * engine.ranks();
  require(experts >= 1 && experts <= kMaxExperts, "experts is {}; expected 1 to {}", experts, kMaxExperts);
  const Placement placement = Placement::of(static_cast<int>(experts), engine.ranks());
  const int local = placement.count(engine.rank());

  Items items(mesh);
  for (size_t index = 0; index < replicas.size(); ++index) {
    const Span stored = items.admit_stored("replicas", index, replicas[index]);
    const int64_t bytes = items.admit("originals", index, originals[index]);
    require(replicas[index].shape[0] == slots, "replicas[{}] has {} rows, but mapping has {} slots per rank", index,
            replicas[index].shape[0], slots);
    const int64_t row_bytes = stored.bytes / slots;
    require(originals[index].shape[0] == local && bytes == local * row_bytes,
            "originals[{}] has {} rows and {} bytes; expected a row of {} bytes for each of {} local experts", index,
            originals[index].shape[0], bytes, row_bytes, local);
    items.add({stored, row_bytes, originals[index].as<std::byte>()}, bytes);
  }
  const bool adds = kind == CallKind::kAddGradients;
  items.require_apart(adds);

  const auto lock = mesh.engine().lock();
  Crossed<TransferCall> call = mesh.prepare(kind, items.bytes());
  if (adds) call.dtype = items.summed_type();
  call.purpose.digest = items.digest() + Purpose::mix(static_cast<uint64_t>(call.dtype), experts);
  call.replicas = {mapping.as<int32_t>(), static_cast<int>(slots), placement, {}};
  call.reserve(call.replicas.experts, engine.ranks() * call.replicas.slots + 1);
  items.launch(call, stream);
}

}  // namespace

Replicas::Replicas(const Group& group, const PeerConfig& config, const ReplicasConfig& replicas)
    : Peers(make_mesh(group, config, replicas)) {}

Tensor Replicas::storage() const { return mesh().storage(); }

void Replicas::copy_weights(std::span<const Tensor> replicas, std::span<const Tensor> originals, const Tensor& mapping,
                            int experts, Stream stream) {
  const TraceRange range("copy_weights");
  transfer(mesh(), CallKind::kCopyWeights, replicas, originals, mapping, experts, stream);
}

void Replicas::add_gradients(std::span<const Tensor> replicas, std::span<const Tensor> originals, const Tensor& mapping,
                             int experts, Stream stream) {
  const TraceRange range("add_gradients");
  transfer(mesh(), CallKind::kAddGradients, replicas, originals, mapping, experts, stream);
}

}  // namespace expertway
