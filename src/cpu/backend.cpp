#include "core/backend.hpp"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <new>

#include "cpu/team.hpp"
#include "cpu/threads.hpp"
#include "cross/combine.hpp"
#include "cross/dispatch.hpp"
#include "memory/node.hpp"

namespace expertway {
namespace {

constexpr std::align_val_t kAlignment{kLineBytes};
// More threads than this seldom find more memory bandwidth.
constexpr int kMostDefaultThreads = 8;

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

class CpuBackend final : public Backend {
 public:
  Capabilities connect(const Group& group, const std::vector<int>& nodes, size_t window_bytes) override {
    within_node(group, nodes, [&](const Group& node) { windows_ = map_host_windows(node, window_bytes); });
    const std::vector<Place> places = gather_places(group);
    const auto sharers = std::ranges::count(places, places[group.rank].boot_id, &Place::boot_id);
    return {.default_channels = std::clamp(usable_cores() / static_cast<int>(sharers), 1, kMostDefaultThreads),
            .max_channels = kMaxChannels,
            .scratch_bytes = INT_MAX,
            .round_bytes = INT_MAX,
            .most_channel_round_bytes = 512 << 10,
            .streaming_pieces = {kMaxRowBytes, kMaxRowBytes, kMaxRowBytes, cpu::Team::kTailWithRow},
            .decode_pieces = {}};
  }

  std::shared_ptr<net::Gpu> prepare_crossing() override { return nullptr; }

  [[nodiscard]] const Windows& windows() const override { return windows_; }
  [[nodiscard]] Report* report() const override { return report_.get(); }

  [[nodiscard]] bool decodes(const RoutedCall& /*call*/, int /*experts*/, int64_t /*max_tokens*/) const override {
    return false;
  }

  void launch(const Call& call, Stream /*stream*/) override { run_channels(call, &call); }
  void launch(const DispatchCall& call, Stream /*stream*/) override { run_channels(call, &call); }
  void launch(const CombineCall& call, Stream /*stream*/) override { run_channels(call, &call); }
  void launch(const CountCall& call, Stream /*stream*/) override { run_channels(call, nullptr); }
  void launch(const Crossed<Call>& call, Stream /*stream*/) override { cross(call); }
  void launch(const Crossed<DispatchCall>& call, Stream /*stream*/) override { cross(call); }
  void launch(const Crossed<CombineCall>& call, Stream /*stream*/) override { cross(call); }

  void allocate(Tensor& tensor, Stream /*stream*/) override {
    tensor.data = ::operator new(tensor.extent_bytes(), kAlignment);
    tensor.owner = {tensor.data, [](void* data) { ::operator delete(data, kAlignment); }};
  }

  [[nodiscard]] bool capturing(Stream /*stream*/) const override { return false; }
  [[nodiscard]] bool busy() const override { return false; }
  void synchronize(Stream /*stream*/) override {}
  void read(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void write(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

 private:
  struct alignas(kLineBytes) Line {
    std::array<std::byte, kLineBytes> bytes;
  };

  template <class Team = cpu::Team, class AnyCall, class... Extra>
  void run_channels(const AnyCall& call, const Call* peers, const Extra&... extra) {
    const size_t lines = divide_up(call.scratch_bytes, kLineBytes);
    scratch_.resize(std::max(scratch_.size(), lines * call.geometry.channels.value));
    threads_.run(call.geometry.channels.value, [&](int channel) {
      auto* scratch = reinterpret_cast<std::byte*>(scratch_.data() + channel * lines);
      Team team(extra..., channel, scratch, peers);
      run(team, call);
      cpu::finish_stores();
    });
  }

  template <class AnyCall>
  void cross(const Crossed<AnyCall>& call) {
    run_channels<CrossingTeam<cpu::Team>>(call, &call, call.crossing);
    // A call that has returned needs nothing more from this process, which may now end in any way.
    if (call.runs(kReceive) || load_word(&report_->failed) != 0) call.crossing.proxy->drain();
  }

  Windows windows_;
  std::unique_ptr<Report> report_ = std::make_unique<Report>();
  std::vector<Line> scratch_;
  cpu::Threads threads_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace expertway
