// The arguments of one launch, as the host hands them to either device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/geometry.hpp"
#include "core/jobs.hpp"
#include "core/records.hpp"
#include "core/window.hpp"

namespace expertway {

struct Meters;

/// A launch runs any of these steps of a call.
enum Step : uint8_t {
  kSend = 1,
  kCount = 2,  // Tells the host the exact sizes.
  kReceive = 4,
  kClear = 8,       // On its own: zeroes empty rows, which the decode kernel leaves.
  kInterrupt = 16,  // On its own, and beside the launches that are running: raises the alarm.
};

struct Launch {
  Geometry geometry;
  Divisor ranks{};
  Divisor topk{};
  int scratch_bytes = 0;

  template <class T>
  void reserve(Scratch<T>& array, int elements) {
    array.offset = scratch_bytes;
    scratch_bytes += round_up(elements * static_cast<int>(sizeof(T)), 16);
  }
};

/// What a channel learns when it opens.
struct alignas(16) Opening {
  int64_t lane_offset;
  Tag tag;
  uint32_t id;
  uint64_t started;
  uint64_t announced;
};

/// A launch that talks to peers. On its own it is a barrier or, with no steps, only announces finished calls.
struct Call : Launch {
  std::byte* windows = nullptr;
  int64_t window_stride = 0;
  WindowLayout window;
  int rank = 0;
  int steps = 0;
  int age = 0;          // Calls begun since this one.
  int unfinished = 0;   // Calls begun, this one included, from the oldest that is unfinished.
  uint64_t serial = 0;  // The host's name for the call.
  uint64_t first_call = 0;
  int64_t timeout_ns = 0;
  Report* report = nullptr;
  Meters* meters = nullptr;  // Null unless the call counts towards statistics.
  bool count_traffic = false;
  uint32_t fields[kFieldCount] = {};  // NOLINT(*-avoid-c-arrays): std::array's members are host functions.

  [[nodiscard]] int budget() const { return static_cast<int>(fields[kBudget]); }
  [[nodiscard]] EXPERTWAY_SHARED bool runs(Step step) const { return (steps & step) != 0; }
  [[nodiscard]] EXPERTWAY_SHARED Control* control(int peer) const {
    return reinterpret_cast<Control*>(windows + peer * window_stride);
  }
};

/// What chooses among the instantiations of a GPU kernel.
struct KernelVariant {
  DType dtype = DType::kBFloat16;
  bool aligned = false;
  bool extras = false;       // They have kernels of their own, so that they cost the usual calls nothing.
  bool times_waits = false;  // Likewise, in the decode kernels, where even unused it costs 2% of a small call.
};

struct RoutedCall : Call {
  RoutingView routing{};
  int tokens = 0;
  Layout layout = Layout::kGrouped;
  DType dtype = DType::kUInt8;          // Of the input rows.
  int row_bytes = 0;                    // On the link; in an FP8 combine, before the cast.
  int tail_offset = 0;                  // Of the words that travel in a slot beside the row.
  bool decode = false;                  // The GPU's single-round kernels run it.
  bool aligned = false;                 // Every row starts and ends on a multiple of 16 bytes.
  bool extras = false;                  // A block format, tiled scales, an FP8 combine, or signals.
  Cut cuts[Share::kMostPartsLog2 + 1];  // NOLINT(*-avoid-c-arrays): by the logarithm of the number of parts.
  Scratch<Share> share;
  Scratch<Source> sources;
  JobList arrivals;  // A job for each token that has an expert here.

  void reserve_jobs(JobList& list, int per_token) {
    list.room = per_token * geometry.chunk();
    reserve(list.jobs, per_token * geometry.segment());
    reserve(list.counts, geometry.first_round(1));
  }

  [[nodiscard]] EXPERTWAY_SHARED bool compact() const { return layout == Layout::kCompact; }
  [[nodiscard]] KernelVariant variant() const { return {dtype, aligned, extras, meters != nullptr}; }
};

inline constexpr int kDecodeIdsPerWord = 4;

/// `topk_ids`, in either width.
struct Ids {
  const void* data = nullptr;
  bool wide = false;
  Placement placement;

  EXPERTWAY_SHARED int64_t operator[](int index) const {
    return wide ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
  [[nodiscard]] EXPERTWAY_SHARED bool names_expert(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(placement.experts);
  }
  /// An expert, or -1.
  [[nodiscard]] EXPERTWAY_SHARED bool allows(int64_t id) const {
    return static_cast<uint64_t>(id) + 1 <= static_cast<uint64_t>(placement.experts);
  }
};

struct DispatchCall : RoutedCall {
  static constexpr int kTileChoices = 256;
  static_assert(kTileChoices >= kMaxTopk);
  static constexpr int kScaleTileRows = 128;

  const std::byte* x = nullptr;
  int64_t x_stride = 0;
  int slab_rows = 0;  // Zero in other layouts.
  Quantize quantize = Quantize::kNone;
  ScaleFormat scale_format = ScaleFormat::kFloat;
  bool tiled_scales = false;
  const uint32_t* scales = nullptr;  // The caller's: those of its rows or, in a cast, the global one.
  int64_t scale_row_stride = 0;
  int64_t scale_column_stride = 0;
  int scale_words = 0;
  int spare_scale_bytes = 0;  // In the last word of packed scales.
  const uint32_t* weights = nullptr;
  int weight_words = 0;
  Ids ids;
  bool replay = false;

  int first_expert = 0;
  int local_experts = 0;
  Divisor id_words{};  // Decode: the words that a token's ids take.
  Cut stage_cut;
  bool stages_tail = false;
  bool pulls_tail = false;
  Divisor count_columns{};  // The local experts, and one more for whole tokens.
  int alignment = 1;
  int rows = 0;          // The capacity; per expert for slabs.
  int table_tokens = 0;  // The capacity of `routing.routes`.

  std::byte* out = nullptr;
  RowStrides out_strides;
  uint32_t* out_scales = nullptr;
  RowStrides out_scale_strides;
  int64_t out_scale_column_stride = 0;
  uint32_t* out_weights = nullptr;
  void* out_ids = nullptr;
  int32_t* expert_load = nullptr;
  bool foreign_weights = false;
  Zero zero = Zero::kNone;
  bool clears = false;  // Empty rows need zeros, or ids of -1.
  bool large = false;   // The output will not stay in a CPU's cache.

  Scratch<Target> targets;
  Scratch<int32_t> source_tokens;
  Scratch<int32_t> source_starts;
  Scratch<int32_t> earlier;  // [experts + ranks]: the tally of the tokens before a tile.
  Scratch<int32_t> totals;   // The same for the whole batch, on channel 0.
  Scratch<int32_t> tile;
  Scratch<int32_t> bases;    // [ranks, count columns]
  Scratch<int32_t> counts;   // [count columns]
  Scratch<int32_t> offsets;  // [count columns]

  int32_t* signals = nullptr;

  [[nodiscard]] EXPERTWAY_SHARED bool casts() const { return quantize != Quantize::kNone; }
  [[nodiscard]] EXPERTWAY_SHARED const float* global_scale() const { return reinterpret_cast<const float*>(scales); }
};

struct CombineCall : RoutedCall {
  static constexpr int kMostBiases = 2;

  const std::byte* y = nullptr;
  RowStrides y_strides;
  Weights weighting = Weights::kNone;
  const float* weights = nullptr;  // Per row if they came with dispatch; otherwise [tokens, topk].
  Sum sum = Sum::kByRank;
  bool slot_per_rank = false;
  bool own_rows_in_place = false;  // The home reads its own rows from `y`: it has nothing to add to them first.
  int biases = 0;
  const std::byte* bias[kMostBiases] = {};  // NOLINT(*-avoid-c-arrays)
  int64_t bias_stride[kMostBiases] = {};    // NOLINT(*-avoid-c-arrays)
  std::byte* out = nullptr;
  int64_t out_stride = 0;
  bool has_values = false;
  bool add_values = false;
  const float* values = nullptr;
  float* out_values = nullptr;
  bool large = false;
  bool fp8_slots = false;  // They then hold E4M3 values and, from `scales_offset`, a UE8M0 scale for each group.

  JobList sums;         // A job for each of this rank's tokens.
  Scratch<Term> terms;  // [segment, ranks, topk] for `arrivals`, then [segment, biases + topk] for `sums`.
  int first_sum_term = 0;

  const int32_t* signals = nullptr;  // [local experts, blocks]
  int32_t signal_value = 0;
  int signal_blocks = 1;        // Per expert.
  int signal_rows = INT32_MAX;  // Per block.

  [[nodiscard]] EXPERTWAY_SHARED int scales_offset() const {
    return round_up(channels_in({0, row_bytes}).count, int{kLineBytes});
  }
  /// The channels in some bytes of a row, and so the bytes of an FP8 slot that hold them.
  [[nodiscard]] EXPERTWAY_SHARED Range channels_in(Range bytes) const {
    const int size_log2 = dtype == DType::kFloat32 ? 2 : 1;
    return {bytes.first >> size_log2, bytes.count >> size_log2};
  }
  [[nodiscard]] EXPERTWAY_SHARED bool has_signals() const { return signals != nullptr; }
  [[nodiscard]] EXPERTWAY_SHARED bool at_home() const { return sum == Sum::kAtHome; }
  [[nodiscard]] EXPERTWAY_SHARED bool has_tails() const { return has_values || returns_weights(); }
  /// The experts' ranks apply weights that only the home has.
  [[nodiscard]] EXPERTWAY_SHARED bool mails_weights() const { return weighting == Weights::kAtCombine && !at_home(); }
  /// The home applies weights that only the experts' ranks have.
  [[nodiscard]] EXPERTWAY_SHARED bool returns_weights() const {
    return weighting == Weights::kWithDispatch && at_home();
  }
};

/// Counts where a batch would go. It involves no peer.
struct CountCall : Launch {
  Ids ids;
  int tokens = 0;
  int32_t* tokens_per_rank = nullptr;
  int32_t* choices_per_expert = nullptr;
  uint8_t* token_in_rank = nullptr;
  Scratch<int32_t> tally;
};

}  // namespace expertway
