#include "core/fault.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <tuple>

#include "core/formats.hpp"
#include "transfer/call.hpp"

namespace expertway {
namespace {

template <class... Names>
std::string pick(int64_t index, Names... names) {
  const std::array<std::string_view, sizeof...(names)> all{names...};
  return index >= 0 && index < std::ssize(all) ? std::string(all[index]) : std::to_string(index);
}

/// A failure on another node arrives unchecked, so `count` can be any number.
int64_t last_of(int64_t count) { return std::max<int64_t>(count, 0) - 1; }

std::string kind_name(int64_t kind) {
  return pick(kind, "dispatch", "replayed dispatch", "combine", "barrier", "barrier", "send", "receive", "look_up",
              "all_gather", "reduce_scatter", "all_reduce", "copy_weights", "add_gradients");
}

std::string field_name(int field) {
  return pick(field, "the kind of call", "sms", "experts", "topk", "layout", "the batch", "dtype",
              "the bytes per row (hidden size)", "the scales per row", "scale_format", "weights", "sum", "values",
              "exact", "max_tokens");
}

std::string dtype_name(int64_t dtype) {
  return dtype >= 0 && dtype < kDTypeCount ? std::string(name_of(static_cast<DType>(dtype))) : std::to_string(dtype);
}

/// From the `kDType` field.
std::string quantize_name(int64_t value) {
  if (value == dtype_field(DType::kFloat8E4M3, Quantize::kNone)) return std::string(name_of(Quantize::kFp8));
  return std::apply([&](auto... names) { return pick(value >> kQuantizeShift, names...); }, kQuantizeNames);
}

std::string field_value(int field, int64_t value) {
  switch (field) {
    case kKind:
      return kind_name(value);
    case kLayout:
      return pick(value, "grouped", "slabs", "compact");
    case kBatch:
      return fmt::format("the batch of call {}", last_of(value));
    case kDType:
      return dtype_name(value % (1 << kQuantizeShift));
    case kScaleFormat:
      return pick(value, "float", "pow2", "ue8m0");
    case kWeights:
      return pick(value, "no weights", "weights sent with dispatch", "weights given at combine");
    case kSum:
      return pick(value, "by_rank", "by_column", "at_home");
    case kExact:
      return pick(value, "static sizes", "exact sizes");
    case kTokenLimit:
      return value == 0 ? "none" : std::to_string(value);
    case kValues:
      return pick(value, "no values", "values", "values that are added");
    default:
      return std::to_string(value);
  }
}

std::string other_purpose(const Failure& failure) {
  const auto& [fault, rank, kind] = failure;
  if (fault.detail == Purpose::kKind) {
    return fmt::format("the kind of call: rank {} has {}, and rank {} has {}", rank, kind_name(fault.limit), fault.peer,
                       kind_name(fault.value));
  }
  if (fault.detail == Purpose::kBytes || kind == CallKind::kLookUp) {
    return fmt::format("{}: rank {} has {}, and rank {} has {}", kind == CallKind::kLookUp ? "the table" : "the bytes",
                       rank, fault.limit, fault.peer, fault.value);
  }
  return fmt::format("the tensors' places in the storage, their lengths or type, or {}: ranks {} and {} differ",
                     kind >= CallKind::kCopyWeights ? "the mapping" : "the scale", rank, fault.peer);
}

std::pair<ErrorCode, std::string> explain(const Failure& failure, std::string_view link_error) {
  const auto& [fault, rank, kind] = failure;
  switch (fault.problem) {
    case Problem::kTimeout:
    case Problem::kRelayedTimeout:
      if (fault.detail == static_cast<int>(Phase::kSignal)) {
        const RowBlock block{static_cast<int32_t>(fault.value)};
        return {ErrorCode::kTimeout,
                fmt::format("timed out after {:g} s waiting for the signal of local expert {}, block {}",
                            static_cast<double>(fault.limit) / 1e9, block.expert(), block.index())};
      }
      return {
          ErrorCode::kTimeout,
          fmt::format(
              "timed out after {:g} s waiting for rank {} to {}{}", static_cast<double>(fault.limit) / 1e9, fault.peer,
              pick(fault.detail, "finish an earlier call", "start the call", "send its counts", "send its routes",
                   "send its weights", "send its rows", "take the rows sent to it", "accept writes from the network",
                   "signal", "send its data", "take the data that is there for it"),
              fault.problem == Problem::kTimeout ? "" : fmt::format(", or for rank {} to relay that", fault.value))};
    case Problem::kMismatch:
      if (fault.detail == kOrigin && kind != CallKind::kDispatch) {
        return {ErrorCode::kMismatch,
                fmt::format("ranks disagree about the batch: those of ranks {} and {} come from different exchanges",
                            rank, fault.peer)};
      }
      if (fault.detail == kDType && fault.limit >> kQuantizeShift != fault.value >> kQuantizeShift) {
        return {ErrorCode::kMismatch,
                fmt::format("ranks disagree about quantize: rank {} has {}, and rank {} has {}", rank,
                            quantize_name(fault.limit), fault.peer, quantize_name(fault.value))};
      }
      return {ErrorCode::kMismatch,
              fmt::format("ranks disagree about {}: rank {} has {}, and rank {} has {}", field_name(fault.detail), rank,
                          field_value(fault.detail, fault.limit), fault.peer, field_value(fault.detail, fault.value))};
    case Problem::kBadId:
      return {ErrorCode::kBadId, fmt::format("topk_ids[{}, {}] is {}; with {} experts an id is from -1 to {}",
                                             fault.detail, fault.peer, fault.value, fault.limit, last_of(fault.limit))};
    case Problem::kBadReplica:
      return {ErrorCode::kBadId, fmt::format("expert_map[{}, {}] is {}; with {} experts an entry is from -1 to {}",
                                             fault.detail, fault.peer, fault.value, fault.limit, last_of(fault.limit))};
    case Problem::kNoReplica:
      return {ErrorCode::kBadId, fmt::format("topk_ids[{}, {}] is {}, for which expert_map has no replica",
                                             fault.detail, fault.peer, fault.value)};
    case Problem::kOtherPurpose:
      return {ErrorCode::kMismatch, "ranks disagree about " + other_purpose(failure)};
    case Problem::kBadIndex:
      return {ErrorCode::kBadId, fmt::format("indices[{}, {}] is {}; with {} rows an index is from 0 to {}",
                                             fault.detail, fault.peer, fault.value, fault.limit, last_of(fault.limit))};
    case Problem::kBadMapping:
      return {ErrorCode::kBadId, fmt::format("mapping[{}, {}] is {}; with {} experts an entry is from -1 to {}",
                                             fault.detail, fault.peer, fault.value, fault.limit, last_of(fault.limit))};
    case Problem::kTooManyRows:
      return {ErrorCode::kOverflow,
              fmt::format("{} needs {} rows, but the capacity is {}",
                          fault.detail < 0 ? "the output" : fmt::format("expert {}", fault.detail), fault.value,
                          fault.limit)};
    case Problem::kTooManyTokens:
      return {ErrorCode::kOverflow, fmt::format("the ranks sent {} tokens in all, but this one has room for the routes "
                                                "of {}; give every rank the same max_tokens",
                                                fault.value, fault.limit)};
    case Problem::kBrokenLink:
      return {ErrorCode::kTimeout,
              fmt::format("the link to rank {} broke{}{}", fault.peer, link_error.empty() ? "" : ": ", link_error)};
    case Problem::kCorrupt:
      return {ErrorCode::kMismatch,
              fmt::format("rank {} sent the number {}, which is out of range", fault.peer, fault.value)};
    case Problem::kInterrupted:
      return {ErrorCode::kInterrupted, "it was interrupted while it waited for a peer"};
    case Problem::kFailedBatch:
      break;
  }
  return {ErrorCode::kMismatch, "the batch comes from a dispatch that failed"};
}

}  // namespace

Error describe(const Failure& failure, int reader, std::string_view link_error) {
  const auto [code, cause] = explain(failure, reader == failure.rank ? link_error : "");
  return {code, fmt::format("{} failed on rank {}{}: {}. This {} has ended; create a new one",
                            kind_name(static_cast<int64_t>(failure.kind)), failure.rank,
                            reader == failure.rank ? "" : fmt::format(" (this is rank {})", reader), cause,
                            failure.kind < CallKind::kMeeting ? "exchange" : "object")};
}

}  // namespace expertway
