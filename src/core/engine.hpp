// The host's state of an exchange: its device, its windows, and which calls are in flight.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "core/backend.hpp"
#include "core/require.hpp"
#include "cross/network.hpp"
#include "expertway/batch.hpp"
#include "expertway/exchange.hpp"

namespace expertway {

inline constexpr int64_t kLeastWindowBytes = 256 << 10;

/// Only `check`, and the accessors of what `rejoin` leaves alone, may be used without holding `lock`.
class Engine {
 public:
  Engine(const Group& group, Config config);
  Engine(const Engine&) = delete;
  Engine(Engine&&) = delete;
  Engine& operator=(const Engine&) = delete;
  Engine& operator=(Engine&&) = delete;
  ~Engine();

  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Capabilities& capabilities() const { return capabilities_; }
  [[nodiscard]] int rank() const { return common_.rank; }
  [[nodiscard]] int ranks() const { return common_.ranks.value; }
  [[nodiscard]] Backend& backend() const { return *backend_; }
  [[nodiscard]] const std::vector<int>& nodes() const { return nodes_; }
  [[nodiscard]] int sms() const { return sms_; }
  /// Random, equal on all ranks, and new after `rejoin`.
  [[nodiscard]] uint32_t name() const { return name_; }
  /// Null within one node, unless the exchange carries on.
  [[nodiscard]] const Network* network() const { return network_.get(); }
  /// Null within one node.
  [[nodiscard]] net::Proxy* proxy() const { return network_ ? network_->proxy() : nullptr; }
  /// Of the largest node.
  [[nodiscard]] int node_ranks() const { return network_ ? network_->node_ranks() : ranks(); }

  /// Throws the error of a call that failed while running.
  void check() const;

  /// Fills in what every call has. Throws if the exchange cannot take another call.
  void prepare(Call& call, CallKind kind, int sms) const;
  /// A call's `sms` argument as a number of channels.
  [[nodiscard]] int budget(int sms) const;
  [[nodiscard]] Placement placement(int experts) const;
  /// Checks `topk_ids` and its limits.
  [[nodiscard]] Ids read_ids(const Tensor& topk_ids, int experts) const;
  /// Checks that a routing can be used here, and has the call check that the peers' are from the same exchange.
  void admit(const std::shared_ptr<const Routing>& routing, Call& call) const;
  void require_scratch(const Launch& launch, int experts) const;

  /// Divides the lane, and the network's buffers if there are any.
  template <class AnyCall>
  void plan(Crossed<AnyCall>& call, const Demand& demand) const {
    if (network_) return network_->plan(call, demand);
    call.geometry = plan_geometry(call.window, demand);
  }
  /// Whether the decode kernels run a call in which no rank has over `max_tokens`.
  [[nodiscard]] bool decodes(const RoutedCall& call, int experts, int64_t max_tokens) const {
    return !network_ && backend_->decodes(call, experts, max_tokens);
  }

  /// `like` describes the tensor, and has no memory yet.
  [[nodiscard]] Tensor allocate(Tensor like, Stream stream) const;
  [[nodiscard]] Tensor allocate(DType dtype, std::initializer_list<int64_t> shape, Stream stream) const;

  /// Launches a call's first steps.
  template <class AnyCall>
  void begin(Crossed<AnyCall>& call, int steps, Stream stream) {
    call.steps = steps;
    call.unfinished = static_cast<int>(in_flight_.size()) + 1;
    call.serial = begun_ + 1;
    launch(call, stream);
    if (!call.runs(kReceive)) in_flight_.push_back(call.serial);
    ++begun_;
    last_kind_ = call.fields[kKind];
  }

  template <class AnyCall>
  void resume(Crossed<AnyCall>& call, Step step, Stream stream) {
    require(std::ranges::count(in_flight_, call.serial) > 0, "the call was sent before the exchange was rejoined");
    call.steps = step;
    call.age = static_cast<int>(begun_ - call.serial);
    call.unfinished = static_cast<int>(begun_ - in_flight_.front()) + 1;
    launch(call, stream);
    if (step != kReceive) return;
    std::erase(in_flight_, call.serial);
    if (call.age > 0) announce_finished(stream);
  }

  /// Launches a call that uses no lane.
  void transfer(Crossed<TransferCall>& call, Stream stream) {
    if (network_) call.crossing = network_->crossing();
    last_kind_ = call.fields[kKind];
    launch(call, stream);
  }

  /// Waits until the dispatch that ran its `kCount` step has reported.
  [[nodiscard]] const Report& await_counts(uint64_t serial) const;

  void barrier(Stream stream);
  [[nodiscard]] Tensor masked(const Tensor& out, Stream stream);
  void mask(int rank, Stream stream);
  void rejoin(const Group& group, Stream stream);
  /// Waits for the launches so far, and for `stream`.
  void await_stream(Stream stream) const;
  /// Waits for the launches so far and their network writes, and for `stream`.
  void synchronize(Stream stream);
  [[nodiscard]] RouteCounts count_routes(const Tensor& topk_ids, int experts, Stream stream) const;
  [[nodiscard]] std::vector<Traffic> traffic() const;
  [[nodiscard]] Statistics statistics(Stream stream);

 private:
  template <class AnyCall>
  void launch(const Crossed<AnyCall>& call, Stream stream) const {
    if (!network_) return backend_->launch(static_cast<const AnyCall&>(call), stream);
    backend_->launch(call, stream);
    // A kernel cannot wake the proxy, and after a send half no caller is left to help it.
    const bool unattended = config_.device != kCpu || call.steps == kSend || config_.carry_on;
    if (unattended && proxy() != nullptr) proxy()->wake();
  }
  [[nodiscard]] Crossed<Call> rowless_call() const { return {common_, network_ ? network_->crossing() : Crossing{}}; }
  void announce_finished(Stream stream);

  // Collective, and the same steps for a rank that rejoins as for a new one.
  void connect(const Group& group);
  void agree_on_capabilities(const Group& group);

  void lay_out(const Members& members, int process);
  void restart_calls(std::byte* window);
  void reset_meters();
  void log_connection(std::string_view event) const;
  // Makes the fault readable. Partner: `tell_host`.
  [[nodiscard]] bool has_failed() const { return load_acquire(&common_.report->failed) != 0; }
  [[nodiscard]] bool has_ended() const { return has_failed() || interrupted_.load(); }
  template <class Done>
  void await_device(Done done) const;
  void require_carrying_on(std::string_view call) const;

  Config config_;
  std::vector<int> nodes_;
  std::unique_ptr<Network> network_;  // Outlasts the backend, whose last kernels may still be posting to it.
  Windows meters_;                    // Likewise.
  std::chrono::steady_clock::time_point metered_since_;
  std::unique_ptr<Backend> backend_;
  Capabilities capabilities_{};
  int sms_ = 0;
  uint32_t name_ = 0;
  Call common_;
  std::mutex mutex_;
  // Graph replays advance only the device's call numbers, so these serial numbers give distances and nothing more.
  uint64_t begun_ = 0;
  std::vector<uint64_t> in_flight_;
  uint32_t last_kind_ = 0;
  mutable std::atomic<bool> interrupted_ = false;
};

}  // namespace expertway
