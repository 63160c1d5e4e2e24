#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "expertway/batch.hpp"
#include "expertway/error.hpp"
#include "expertway/log.hpp"
#include "expertway/network.hpp"
#include "expertway/options.hpp"
#include "expertway/statistics.hpp"
#include "expertway/tensor.hpp"

namespace expertway {

class Engine;
template <class Result>
class Operation;

/// A call whose send half has been issued. No kernel is resident until `receive`.
template <class Result>
class Pending {
 public:
  explicit Pending(std::shared_ptr<Operation<Result>> operation) : operation_(std::move(operation)) {}

  /// Issues the receive half. A second call only returns the result again.
  const Result& receive(Stream stream = nullptr);
  /// The outputs, whose contents are valid after `receive`. With exact sizes they exist only then.
  [[nodiscard]] const Result& result() const;
  /// Whether the batch may be too large for the window, so that the receive half still reads the input rows.
  [[nodiscard]] bool reads_input() const;

 private:
  std::shared_ptr<Operation<Result>> operation_;
};

/// Bytes that this rank has moved to or from one peer's window.
struct Traffic {
  uint64_t dispatch_bytes = 0;  ///< Rows read from it, with their scales and weights.
  uint64_t combine_bytes = 0;   ///< Rows written to it, with their values.
  uint64_t routing_bytes = 0;   ///< Counts, routes and late weights written to it.
};

/// Moves tokens to their experts and back. Every rank makes the same calls in the same order.
///
/// On a GPU, calls are asynchronous and can be captured in a graph unless they wait for exact sizes. Calls on
/// different streams run in the order they were made, so a call's stream must last until the next call.
/// Any thread may call. Destruction waits for the GPU's queued work, but never for a peer to close.
class Exchange {
 public:
  /// Collective. If it fails on one rank, it throws on all.
  Exchange(const Group& group, const Config& config);

  /// `x` is [tokens, hidden]. `topk_ids` is int32 or int64 [tokens, topk], where -1 chooses nothing.
  /// `topk_weights` is float32 of the same shape, or absent.
  Batch dispatch(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights = {},
                 const DispatchOptions& options = {});
  /// Replays a routing: sends new rows, of any type or width, into the same positions. The host never waits.
  Batch dispatch(const Tensor& x, const std::shared_ptr<const Routing>& routing, const Tensor& topk_weights = {},
                 const DispatchOptions& options = {});
  /// `y` has the rows of `batch.x`. Only the batch's routing and weights are used.
  Tensor combine(const Tensor& y, const Batch& batch, const CombineOptions& options = {});

  // Send halves. A call must be received before the call after next begins.
  Pending<Batch> send_dispatch(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights = {},
                               const DispatchOptions& options = {});
  Pending<Batch> send_dispatch(const Tensor& x, const std::shared_ptr<const Routing>& routing,
                               const Tensor& topk_weights = {}, const DispatchOptions& options = {});
  Pending<Tensor> send_combine(const Tensor& y, const Batch& batch, const CombineOptions& options = {});

  /// Involves no other rank. Ids that name no expert count nowhere. Zero `experts` is the configured number.
  RouteCounts count_routes(const Tensor& topk_ids, int experts = 0, Stream stream = nullptr);

  /// Later work on `stream` starts once every rank has reached its barrier.
  void barrier(Stream stream = nullptr);
  /// Throws if a call that has already run failed. Dispatch, combine and barrier begin with this.
  void check() const;
  /// Waits for this rank's calls, then checks. Graph replays are covered if they ran on `stream`.
  void synchronize(Stream stream = nullptr);

  // These three need `Config::carry_on`.

  /// int32 [ranks]: 1 for each rank that this one has masked by this point of the stream. Such a rank's rows are
  /// absent from a dispatch or zero, and its experts may be left out of any sum. `out` may be absent.
  Tensor masked(const Tensor& out = {}, Stream stream = nullptr);
  /// Masks a rank for the later calls, without waiting for the timeout.
  void mask(int rank, Stream stream = nullptr);
  /// Collective over `group`, whose other processes call this too or create an exchange. Afterwards exactly the ranks
  /// outside the group are masked. Graphs stay valid, and batches do not. It also revives an exchange that has ended.
  void rejoin(const Group& group, Stream stream = nullptr);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] int sms() const;
  /// Larger budgets are lowered to this: the device's SMs, divided among the ranks that share it.
  [[nodiscard]] int max_sms() const;
  [[nodiscard]] int64_t window_bytes() const;
  /// One entry per rank. Needs `Config::count_traffic`, and waits for this rank's calls.
  std::vector<Traffic> traffic();
  /// Needs `Config::statistics`. Waits for this rank's calls, and for graph replays on `stream`. It involves no other
  /// rank, and works after a failure too.
  Statistics statistics(Stream stream = nullptr);

  /// Each rank's node. Nodes are numbered from zero, in the order of their first ranks. One that has not joined has -1.
  /// `rejoin` changes it.
  [[nodiscard]] const std::vector<int>& nodes() const;
  /// `kRelay` or `kDirect`. It has no effect within one node.
  [[nodiscard]] Mode mode() const;
  // Within one node these are empty, and zero unless the exchange carries on.
  [[nodiscard]] int64_t network_bytes() const;
  [[nodiscard]] Transport transport() const;
  /// One entry per rank. Waits for this rank's calls, and for their writes.
  std::vector<NetworkTraffic> network_traffic();

 private:
  std::shared_ptr<Engine> engine_;
};

/// Collective. What `Exchange::nodes` would be for an exchange on `device`, without creating one.
std::vector<int> nodes_of(const Group& group, Device device);

/// The experts [first, end) of `rank`. Where they do not divide evenly, the lower ranks hold one more.
std::pair<int, int> expert_range(int experts, int ranks, int rank);

/// A window size with which send halves hold all of `tokens` tokens, whatever the options.
int64_t window_bytes_for(int ranks, int64_t tokens, int64_t row_bytes, int topk);

/// Whether this build has the CUDA kernels.
bool built_with_cuda();
/// Whether this build can reach other nodes.
bool built_with_network();

}  // namespace expertway
