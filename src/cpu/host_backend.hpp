// Windows in host memory, and a thread for each channel.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <new>

#include "core/alarm.hpp"
#include "core/backend.hpp"
#include "cpu/rows.hpp"
#include "cpu/threads.hpp"
#include "memory/node.hpp"
#include "net/proxy.hpp"

namespace expertway::cpu {

/// `Runner` says what runs a channel: `Runner::run(call, channel, scratch, interruption)` does, on the thread that
/// calls it, and `Runner::capabilities(sharers)` is what it can do when that many ranks share the machine.
template <class Runner>
class HostBackend final : public Backend {
 public:
  explicit HostBackend(std::function<bool()> interrupted) : interrupted_(std::move(interrupted)) {}

  Windows share(const Group& group, const std::vector<int>& nodes, size_t bytes) override {
    Windows windows;
    within_node(group, nodes, [&](const Group& node) { windows = map_host_windows(node, bytes); });
    return windows;
  }

  Windows share_storage(const Group& group, const std::vector<int>& nodes, size_t bytes, bool /*on_host*/) override {
    return share(group, nodes, bytes);
  }

  void keep(Windows windows) override { windows_ = std::move(windows); }

  Capabilities capabilities(const Group& group) override {
    const std::vector<Place> places = gather_places(group);
    return Runner::capabilities(
        static_cast<int>(std::ranges::count(places, places[group.rank].boot_id, &Place::boot_id)));
  }

  std::shared_ptr<net::Gpu> prepare_crossing() override { return nullptr; }
  void prepare_transfers(Task /*task*/, bool /*crossing*/) override {}

  [[nodiscard]] const Windows& windows() const override { return windows_; }
  [[nodiscard]] Report* report() const override { return report_.get(); }

  [[nodiscard]] bool decodes(const RoutedCall& /*call*/, int /*experts*/, int64_t /*max_tokens*/) const override {
    return false;
  }

  void launch(const Call& call, Stream /*stream*/) override { run_channels(call); }
  void launch(const DispatchCall& call, Stream /*stream*/) override { run_channels(call); }
  void launch(const CombineCall& call, Stream /*stream*/) override { run_channels(call); }
  void launch(const CountCall& call, Stream /*stream*/) override { run_channels(call); }
  void launch(const MapCall& call, Stream /*stream*/) override { run_channels(call); }
  void launch(const TransferCall& call, Stream /*stream*/) override { run_channels(call); }
  void launch(const Crossed<Call>& call, Stream /*stream*/) override { cross(call); }
  void launch(const Crossed<DispatchCall>& call, Stream /*stream*/) override { cross(call); }
  void launch(const Crossed<CombineCall>& call, Stream /*stream*/) override { cross(call); }
  void launch(const Crossed<TransferCall>& call, Stream /*stream*/) override { cross(call); }

  void copy(std::byte* to, const std::byte* from, size_t bytes, Stream /*stream*/) override {
    copy_row(to, from, bytes, static_cast<int64_t>(bytes) > kLargeOutputBytes);
    finish_stores();
  }

  void allocate(Tensor& tensor, Stream /*stream*/) override {
    tensor.data = ::operator new(tensor.extent_bytes(), kAlignment);
    tensor.owner = {tensor.data, [](void* data) { ::operator delete(data, kAlignment); }};
  }

  [[nodiscard]] bool capturing(Stream /*stream*/) const override { return false; }
  [[nodiscard]] bool busy(std::optional<Stream> /*stream*/) const override { return false; }
  void synchronize_device() override {}
  void read(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void write(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

 private:
  static constexpr std::align_val_t kAlignment{kLineBytes};

  struct alignas(kLineBytes) Line {
    std::array<std::byte, kLineBytes> bytes;
  };

  template <class AnyCall>
  void run_channels(const AnyCall& call) {
    const size_t lines = divide_up(call.scratch_bytes, kLineBytes);
    scratch_.resize(std::max(scratch_.size(), lines * call.geometry.channels.value));
    Interruption interruption(interrupted_);
    const auto job = [&](int channel) {
      Runner::run(call, channel, reinterpret_cast<std::byte*>(scratch_.data() + channel * lines), interruption);
      finish_stores();
    };
    threads_.run(call.geometry.channels.value, job, interruption);
    if constexpr (std::is_base_of_v<Call, AnyCall>) {
      // The wait may have ended by itself just then, but the caller has been told to stop all the same.
      if (interruption.happened() && claim_failure(call)) {
        tell_host(call, failure_of(call, {Problem::kInterrupted, 0, 0, 0, 0}));
      }
    }
  }

  template <class AnyCall>
  void cross(const Crossed<AnyCall>& call) {
    run_channels(call);
    // Waiting for a write to a stopped peer would make the others take this rank for stopped too.
    if (call.crossing.carries_on()) return;
    // A call that has returned needs nothing more from this process, which may now end in any way.
    if (call.runs(kReceive) || load_word(&report_->failed) != 0) call.crossing.proxy->drain();
  }

  std::function<bool()> interrupted_;
  Windows windows_;
  std::unique_ptr<Report> report_ = std::make_unique<Report>();
  std::vector<Line> scratch_;
  Threads threads_;
};

}  // namespace expertway::cpu
