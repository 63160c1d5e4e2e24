#include "expertway/collectives.hpp"

#include "core/trace.hpp"
#include "transfer/items.hpp"

namespace expertway {
namespace {

/// Each copy by a GPU's engines costs microseconds, so short slices are left to a kernel.
constexpr int64_t kLeastEngineBytes = 256 << 10;

/// `unit` is what a slice must hold a whole number of.
int64_t slice_bytes(Span stored, size_t index, int unit, int ranks) {
  require(stored.bytes / unit % ranks == 0, "tensors[{}] has {} elements, which do not divide among {} ranks", index,
          stored.bytes / unit, ranks);
  return stored.bytes / ranks;
}

bool suits_copy_engines(const Mesh& mesh, const Items& items) {
  // The CPU's copies are the caller's thread alone.
  if (mesh.crosses() || (mesh.device() == kCpu && mesh.layout().channels > 1)) return false;
  return items.bytes() > kLeastEngineBytes * mesh.engine().ranks() * std::ssize(items.all());
}

/// Only the two meetings are kernels, of one block: a stream's own waits would have no deadline.
void gather_by_copy_engines(const Mesh& mesh, const Items& items, Crossed<TransferCall>& call, Stream stream) {
  Backend& backend = mesh.engine().backend();
  const int ranks = mesh.engine().ranks();
  const auto slice = [&](int holder, const Item& item, int rank) {
    return mesh.storages().base + holder * mesh.storages().stride + item.stored.first + rank * item.shard_bytes;
  };
  call.task = Task::kMeet;
  call.geometry.channels = Divisor::of(1);
  for (const Item& item : items.all()) {
    if (item.own != nullptr) backend.copy(slice(call.rank, item, call.rank), item.own, item.shard_bytes, stream);
  }
  mesh.launch(call, stream);
  for (int distance = 1; distance < ranks; ++distance) {
    const int peer = (call.rank + distance) % ranks;
    for (const Item& item : items.all()) {
      backend.copy(slice(call.rank, item, peer), slice(peer, item, peer), item.shard_bytes, stream);
    }
  }
  mesh.launch(call, stream);
}

void reduce(const Mesh& mesh, CallKind kind, std::span<const Tensor> tensors, float scale, Stream stream) {
  const int ranks = mesh.engine().ranks();
  Items items(mesh);
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Span stored = items.admit_stored("tensors", index, tensors[index]);
    items.add({stored,
               kind == CallKind::kAllReduce ? Span::stripe_bytes(stored.bytes, ranks)
                                            : slice_bytes(stored, index, size_of(tensors[index].dtype), ranks),
               nullptr},
              0);
  }
  items.require_apart(false);
  const auto lock = mesh.engine().lock();
  Crossed<TransferCall> call = mesh.prepare(kind, items.bytes());
  call.dtype = items.summed_type();
  call.scale = scale;
  call.purpose.digest = items.digest() + Purpose::mix(static_cast<uint64_t>(call.dtype), bits_as<uint32_t>(scale));
  items.launch(call, stream);
}

}  // namespace

Collectives::Collectives(const Group& group, const PeerConfig& config, int64_t storage_bytes)
    : Peers(std::make_shared<Mesh>(
          group, config, [&] { return MeshNeeds{.task = Task::kCollective, .storage_bytes = storage_bytes}; })) {}

Tensor Collectives::storage() const { return mesh().storage(); }
void Collectives::barrier(Stream stream) { mesh().barrier(stream); }

void Collectives::all_gather(std::span<const Tensor> tensors, std::span<const Tensor> sources, Stream stream) {
  const TraceRange range("all_gather");
  require(sources.empty() || sources.size() == tensors.size(), "there are {} tensors but {} sources", tensors.size(),
          sources.size());
  Items items(mesh());
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Span stored = items.admit_stored("tensors", index, tensors[index]);
    Item item{stored, slice_bytes(stored, index, sources.empty() ? size_of(tensors[index].dtype) : 1, size()), nullptr};
    if (!sources.empty()) {
      const int64_t bytes = items.admit("sources", index, sources[index]);
      require(bytes == item.shard_bytes, "sources[{}] has {} bytes; expected {}, since its tensor has {} for {} ranks",
              index, bytes, item.shard_bytes, stored.bytes, size());
      const bool in_place = sources[index].data == tensors[index].as<std::byte>() + rank() * bytes;
      if (!in_place && bytes > 0) item.own = sources[index].as<std::byte>();
    }
    items.add(item, item.own != nullptr ? item.shard_bytes : 0);
  }
  items.require_apart(false);
  const auto lock = mesh().engine().lock();
  Crossed<TransferCall> call = mesh().prepare(CallKind::kAllGather, items.bytes());
  call.purpose.digest = items.digest();
  if (suits_copy_engines(mesh(), items)) return gather_by_copy_engines(mesh(), items, call, stream);
  items.launch(call, stream);
}

void Collectives::reduce_scatter(std::span<const Tensor> tensors, float scale, Stream stream) {
  const TraceRange range("reduce_scatter");
  reduce(mesh(), CallKind::kReduceScatter, tensors, scale, stream);
}

void Collectives::all_reduce(std::span<const Tensor> tensors, float scale, Stream stream) {
  const TraceRange range("all_reduce");
  reduce(mesh(), CallKind::kAllReduce, tensors, scale, stream);
}

}  // namespace expertway
