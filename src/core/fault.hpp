// What a running call reports when it fails, and the error that the host makes of it.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/portable.hpp"
#include "expertway/error.hpp"
#include "expertway/options.hpp"

namespace expertway {

enum class CallKind : uint8_t {
  kDispatch,
  kReplay,
  kCombine,
  kBarrier,
  // Transfers.
  kMeeting,
  kPipelineSend,
  kPipelineReceive,
  kLookUp,
  kAllGather,
  kReduceScatter,
  kAllReduce,
  kCopyWeights,
  kAddGradients,
};

/// The words of a call's header. Ranks must agree on all but `kTokens`.
enum Field : uint8_t {
  kKind,
  kBudget,
  kExperts,
  kTopk,
  kLayout,
  kBatch,
  kDType,
  kRowBytes,
  kScaleWords,
  kScaleFormat,
  kWeights,
  kSum,
  kValues,
  kExact,
  kTokenLimit,  // `max_tokens` for static sizes, or zero.
  kTokens,
  kFieldCount,
  kOrigin = kTokenLimit,  // In its place in a replay or combine: the exchange that made the batch.
};

/// The `kDType` field also has any format that the type does not tell, since the header has no word to spare.
inline constexpr unsigned kQuantizeShift = 8;
constexpr uint32_t dtype_field(DType dtype, Quantize quantize) {
  return static_cast<uint32_t>(dtype) | static_cast<uint32_t>(quantize) << kQuantizeShift;
}

/// The value of the `kWeights` field.
enum class Weights : uint8_t { kNone, kWithDispatch, kAtCombine };

/// What a wait was for.
enum class Phase : uint8_t {
  kEarlierCall,
  kHeader,
  kCounts,
  kRoutes,
  kWeights,
  kRows,
  kCredit,
  kQueue,
  kSignal,
  kData,
  kRoom,
};

/// The rows of a local expert that one of a combine's signals stands for. A timeout in `kSignal` has it as its `value`.
struct RowBlock {
  static constexpr int kMostPerExpert = 1 << 18;
  static_assert(int64_t{kMaxExperts} * kMostPerExpert - 1 <= INT32_MAX);

  int32_t packed;

  EXPERTWAY_SHARED static RowBlock of(int expert, int index) { return {(expert * kMostPerExpert) + index}; }
  [[nodiscard]] EXPERTWAY_SHARED int expert() const { return packed / kMostPerExpert; }
  [[nodiscard]] EXPERTWAY_SHARED int index() const { return packed % kMostPerExpert; }
};

enum class Problem : uint8_t {
  kTimeout,        // `detail` is a Phase, and `limit` the deadline in nanoseconds.
  kMismatch,       // `detail` is a Field, `value` the peer's and `limit` ours.
  kBadId,          // `detail` is the token, `peer` the column and `limit` the number of experts.
  kTooManyRows,    // `detail` is the expert whose slab is full, or -1.
  kTooManyTokens,  // Over all ranks, for the table of routes.
  kFailedBatch,
  kBrokenLink,
  kCorrupt,  // `value` came from `peer` over the network, and is out of range.
  kInterrupted,
  kRelayedTimeout,  // Like `kTimeout`, for words that rank `value` passes on.
  kBadReplica,      // `detail` is the row of `expert_map`, `peer` the column and `limit` the number of slots.
  kNoReplica,       // Like `kBadId`, for an id whose row of `expert_map` is empty.
  kOtherPurpose,    // `detail` is a `Purpose::Part`, `value` the peer's and `limit` ours.
  kBadIndex,        // Like `kBadId`, for a table of `limit` rows.
  kBadMapping,      // Like `kBadReplica`, for the mapping of slots to experts.
};

struct Fault {
  Problem problem;
  int32_t peer;
  int32_t detail;
  int64_t value;
  int64_t limit;
};

/// A fault, with where it happened.
struct Failure {
  Fault fault;
  int32_t rank;
  CallKind kind;
};

/// The error that rank `reader` throws. `link_error` is what its proxy knows about a broken link.
Error describe(const Failure& failure, int reader, std::string_view link_error = {});

}  // namespace expertway
