#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "expertway/tensor.hpp"

namespace expertway {

inline constexpr int kMaxRanks = 128;
inline constexpr int kMaxExperts = 8192;
inline constexpr int kMaxTopk = 128;
inline constexpr int64_t kMaxTokens = (1 << 24) - 2;   ///< Per rank and call.
inline constexpr int64_t kMaxChoices = (1 << 27) - 1;  ///< Tokens times top-k, per rank and call.
inline constexpr int64_t kMaxRowBytes = 1 << 20;
inline constexpr int64_t kDefaultWindowBytes = 60 << 20;
inline constexpr int kSignalStep = 256;  ///< What a dispatch adds to each of its `signals`.

/// The processes that take part. `all_gather` is used only while an exchange is being created or rejoined.
struct Group {
  int rank = 0;
  int size = 1;
  /// Gives every rank's `bytes` bytes, in rank order. A group of one needs none.
  std::function<void(const void* mine, void* everyones, size_t bytes)> all_gather;
};

/// How tokens cross between nodes.
enum class Mode : uint8_t {
  kAuto,    ///< As `EXPERTWAY_MODE` says, and otherwise `kRelay`.
  kRelay,   ///< One copy per node, and one sum back.
  kDirect,  ///< One copy per rank. Sums have the same bits as within a node.
};

struct Config {
  int experts = 0;         ///< Over all ranks. Zero leaves it to each dispatch.
  int topk = 0;            ///< Calls are checked against it. Zero accepts any.
  int64_t hidden = 0;      ///< Likewise.
  int64_t max_tokens = 0;  ///< Per rank. Sizes static outputs; zero makes exact sizes the default.
  Device device = kCpu;
  int sms = 0;  ///< The SMs that a call may use, or threads on the CPU. Zero chooses.
  double timeout_seconds = 60;
  int64_t window_bytes = kDefaultWindowBytes;
  bool count_traffic = false;  ///< Makes `Exchange::traffic` count, which costs some speed.
  Allocator allocator;         ///< For outputs. The default is `operator new` or `cudaMallocAsync`.
  uint64_t first_call = 0;     ///< Where call numbers start, so that tests can cross their wrap.
  Mode mode = Mode::kAuto;
  int64_t network_bytes = 0;  ///< This rank's buffers for other nodes, beside its window. Zero chooses.
  /// A call that waits for a peer or for the GPU asks this every 50 ms, on the caller's thread. True ends the exchange.
  std::function<bool()> interrupted;

  /// A rank that fails, or is silent for the timeout, is masked, and calls finish without it. See `Exchange::masked`.
  bool carry_on = false;
  // With `carry_on`, the group may be only some of the exchange's ranks. The rest are masked until they join.
  int size = 0;             ///< Zero is the group's.
  std::optional<int> rank;  ///< By default the group's.

  /// Makes `Exchange::statistics` count. By default as `EXPERTWAY_STATISTICS` says, and otherwise off.
  std::optional<bool> statistics;
};

enum class Layout : uint8_t {
  kGrouped,  ///< [rows, hidden]: a row per token and expert, each expert's rows together.
  kSlabs,    ///< [local experts, rows, hidden]: the same number of rows for every expert.
  kCompact,  ///< [rows, hidden]: a row per token.
};

enum class Quantize : uint8_t {
  kNone,
  kFp8,    ///< E4M3, with a scale per 128 channels.
  kMxfp8,  ///< E4M3, with a UE8M0 scale per 32 channels. Four scales make an int32.
  kNvfp4,  ///< Pairs of E2M1 as uint8, with an E4M3 or UE8M0 scale per 16 channels. Four scales make an int32.
};

enum class ScaleFormat : uint8_t {
  kFloat,
  kPowerOfTwo,
  kUe8m0,  ///< Powers of two, as four exponent bytes per int32.
};

enum class Zero : uint8_t {
  kNone,
  kGaps,    ///< Rows between an expert's last and the next multiple of the alignment.
  kUnused,  ///< Every row that holds no token.
};

/// How `combine` adds. Each stage accumulates in FP32 and rounds once.
enum class Sum : uint8_t {
  kByRank,    ///< Each rank adds its experts' rows; the home adds those in rank order.
  kByColumn,  ///< The same, with ranks in the order of the last top-k column that names them.
  kAtHome,    ///< Every expert's row travels home and is added in column order: one rounding, more bytes.
  ///< A compact row is already a rank's sum, so there this is `kByColumn`.
};

struct DispatchOptions {
  Tensor scales;  ///< [tokens, any] of 4-byte elements with any strides, for rows that are already quantised.
  Quantize quantize = Quantize::kNone;
  ScaleFormat scale_format = ScaleFormat::kFloat;  ///< For `kFp8`. `kNvfp4` takes `kUe8m0`, in place of E4M3.
  bool column_major_scales = false;                ///< Row stride 1, and a column stride of the rows rounded up to 4.
  Zero zero = Zero::kNone;
  bool foreign_weights = false;  ///< Compact layout: keep the weights of other ranks' columns instead of zeros.
  Tensor out;                    ///< Receives the rows, and may be longer than needed.
  Tensor out_scales;
  int sms = 0;
  Stream stream = nullptr;
  Tensor global_scale;        ///< For `kNvfp4` with E4M3 scales: float32 [1], by default 1, which multiplies the rows.
  bool tiled_scales = false;  ///< In the tiles of 128 rows that Blackwell's block-scaled products take.

  // These decide the routing, so a replay takes them from its batch.
  Layout layout = Layout::kGrouped;
  int alignment = 1;
  std::optional<bool>
      exact;  ///< Wait for the counts on the host. By default, unless `max_tokens` or `capacity` is set.
  int experts = 0;
  int64_t max_tokens = 0;
  int64_t capacity =
      0;  ///< Static rows (per expert, for slabs). The default is `out`'s, or else the worst case; a slab
  ///< then has room for each token once.
  Tensor expert_load;  ///< int32 [local experts], increased by the counts.
  /// int32 or int64 [logical experts, any]: each one's replicas, up to the first -1. `topk_ids` then name its rows, and
  /// its entries name the `experts`. It is read when the send half runs, and may differ between ranks.
  Tensor expert_map;

  /// int32 or uint32 [local experts], for a kernel on another stream to poll. Each has grown by `kSignalStep` once that
  /// expert's outputs are complete, or the call has failed on the device. A replay may have them too.
  Tensor signals;
};

struct CombineOptions {
  std::optional<bool> weighted;  ///< The default is true if there are weights and the layout is not compact.
  Tensor topk_weights;           ///< float32 [tokens, topk]: weights given now, in place of the batch's.
  Sum sum = Sum::kByRank;
  std::array<Tensor, 2> bias;  ///< [tokens, hidden] each; the sum starts from them.
  Tensor out;
  /// float32, shaped like `Batch::weights`: a number per choice to take home, such as its weight's gradient.
  Tensor values;
  Tensor out_values;        ///< float32 [tokens, topk]: receives `values`. Give both or neither.
  bool add_values = false;  ///< Compact layout: add each column over the ranks, instead of taking its owner's.
  int sms = 0;
  Stream stream = nullptr;
  /// `kFp8` casts what each rank sends home to E4M3, with a power of two per 128 channels. The output keeps `y`'s type.
  Quantize quantize = Quantize::kNone;
  /// int32 or uint32 [local experts], or [local experts, blocks] with `signal_rows`. A row of `y` is read only once its
  /// counter is at least `signal_value`, so a running kernel may still be writing the others.
  Tensor signals;
  int signal_value = 1;
  int signal_rows = 0;  ///< Of a block, counted from each expert's first row.
};

}  // namespace expertway
