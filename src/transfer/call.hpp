// The arguments of a launch that carries something other than tokens, and the words that its ranks share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/calls.hpp"
#include "core/team.hpp"

namespace expertway {

/// What ranks must agree on. It goes with every meeting and message.
struct Purpose {
  enum Part : uint8_t { kKind, kBytes, kDigest };

  CallKind kind;
  uint32_t digest;  // Of the other arguments.
  int64_t bytes;

  /// Digests are sums of these, so that lanes can work one out together.
  EXPERTWAY_SHARED static uint32_t mix(uint64_t place, uint64_t value) {
    uint64_t bits = (value + (place + 1) * 0x9E3779B97F4A7C15U) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ bits >> 31U) * 0x94D049BB133111EBU;
    return static_cast<uint32_t>(bits >> 32U);
  }
};

/// What a rank leaves for a neighbour at a meeting, and at the head of a slot.
struct alignas(32) Note {
  uint64_t number;  // Of the meeting or message, from 1. Within a node it publishes the rest.
  Purpose purpose;
  int64_t count;
};

/// One channel's messages to and from one peer. The entry for the rank itself counts meetings in `sent`.
/// They are in the device's memory, so that graph replays advance them.
struct alignas(32) PipeCounts {
  uint64_t sent;
  uint64_t received;
  uint64_t credits;  // What the peer has received. Across nodes a counter of the network stands in for it.
};

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are host functions.
/// Each rank shares one piece of memory with its node: counts, then notes, rings and the caller's storage.
/// A pipe from another node has its ring in the network's region instead.
struct MeshLayout {
  std::byte* shared = nullptr;  // Of the node's first rank.
  int64_t stride = 0;
  int64_t notes = 0;
  int64_t rings = 0;
  int64_t storage = 0;
  int row = 0;  // Counts or notes of one channel, which fill whole cache lines.
  int channels = 0;
  int depth = 0;
  int64_t slot_bytes = 0;  // After the note's line.
  // By peer: which of this rank's rings is the peer's, and the reverse. Those for other nodes are numbered apart.
  uint8_t ring_here[kMaxRanks] = {};
  uint8_t ring_there[kMaxRanks] = {};
};

struct Span {
  int64_t first;
  int64_t bytes;

  [[nodiscard]] EXPERTWAY_SHARED Span part(int64_t index, int64_t length) const {
    const int64_t skipped = smaller(index * length, bytes);
    return {first + skipped, smaller(length, bytes - skipped)};
  }

  /// The length of the parts, in whole lines, that `channels` take of that many bytes.
  EXPERTWAY_SHARED static int64_t stripe_bytes(int64_t bytes, int channels) {
    return round_up<int64_t>(divide_up<int64_t>(bytes, channels), kLineBytes);
  }
};

/// One tensor of a batch.
struct Item {
  Span stored;          // In every rank's storage.
  int64_t shard_bytes;  // Of a rank's slice, or of a replica.
  std::byte* own;       // The caller's tensor that goes with it, if any.
};

struct LookUp {
  const std::byte* shards = nullptr;  // Of the node's first rank.
  int64_t stride = 0;
  int64_t entries = 0;  // Per rank.
  int entry_bytes = 0;  // A row, then its scales, padded to a multiple of 16.
  int row_bytes = 0;
  int unit_bytes = 0;  // The largest of 16, 4 and 1 that rows can be moved in.
  int scale_words = 0;
  Ids indices;
  int count = 0;
  int columns = 0;
  int round = 0;  // Indices that a channel takes at a time.
  std::byte* out = nullptr;
  uint32_t* out_scales = nullptr;
  int64_t scale_strides[2] = {};

  Scratch<const std::byte*> found;   // [round]
  Scratch<const std::byte*> served;  // [round]
  Scratch<int32_t> totals;           // [ranks + 1]: each guest's indices, then the entries of one reply.

  [[nodiscard]] EXPERTWAY_SHARED int scales_offset() const { return round_up(row_bytes, 4); }
};

struct ReplicaMap {
  const int32_t* mapping = nullptr;  // [ranks, slots]
  int slots = 0;
  Placement placement;
  Scratch<int32_t> experts;  // A copy of the mapping, then its digest.
};

/// Each has GPU kernels of its own: together they would not fit the registers.
enum class Task : uint8_t { kMeet, kPassOn, kLookUp, kCollective, kReplicas };

struct TransferCall : Call {
  static constexpr int kMostItems = 32;

  MeshLayout mesh;
  Purpose purpose{};
  Task task = Task::kMeet;
  DType dtype = DType::kFloat32;  // Of sums.
  float scale = 1;
  bool aligned = true;
  Copy outputs = Copy::kToOutput;
  PieceSizes pieces{};
  int64_t step_bytes = 0;  // Of a stripe, at a time.
  Scratch<Term> terms;

  int peer = 0;
  LookUp look_up;
  ReplicaMap replicas;
  int item_count = 0;
  Item items[kMostItems] = {};

  [[nodiscard]] KernelVariant variant() const { return {dtype, aligned}; }
};
// NOLINTEND(*-avoid-c-arrays)

}  // namespace expertway
