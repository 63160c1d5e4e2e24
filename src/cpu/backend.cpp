#include "core/backend.hpp"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <new>

#include "core/combine.hpp"
#include "core/dispatch.hpp"
#include "cpu/team.hpp"
#include "cpu/threads.hpp"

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
  Capabilities connect(const Group& group, size_t window_bytes) override {
    windows_ = map_host_windows(group, window_bytes);
    return {.default_channels = std::clamp(usable_cores() / group.size, 1, kMostDefaultThreads),
            .max_channels = kMaxChannels,
            .scratch_bytes = INT_MAX,
            .round_bytes = INT_MAX,
            .most_channel_round_bytes = 512 << 10,
            .streaming_pieces = {kMaxRowBytes, kMaxRowBytes, kMaxRowBytes, cpu::Team::kTailWithRow},
            .decode_pieces = {}};
  }

  [[nodiscard]] const Windows& windows() const override { return windows_; }
  [[nodiscard]] Report* report() const override { return report_.get(); }

  [[nodiscard]] bool decodes(const RoutedCall& /*call*/, int /*experts*/, int64_t /*max_tokens*/) const override {
    return false;
  }

  void launch(const Call& call, Stream /*stream*/) override { run_channels(call, &call); }
  void launch(const DispatchCall& call, Stream /*stream*/) override { run_channels(call, &call); }
  void launch(const CombineCall& call, Stream /*stream*/) override { run_channels(call, &call); }
  void launch(const CountCall& call, Stream /*stream*/) override { run_channels(call, nullptr); }

  void allocate(Tensor& tensor, Stream /*stream*/) override {
    tensor.data = ::operator new(tensor.extent_bytes(), kAlignment);
    tensor.owner = {tensor.data, [](void* data) { ::operator delete(data, kAlignment); }};
  }

  [[nodiscard]] bool capturing(Stream /*stream*/) const override { return false; }
  [[nodiscard]] bool busy() const override { return false; }
  void synchronize(Stream /*stream*/) override {}
  void read(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

 private:
  struct alignas(kLineBytes) Line {
    std::array<std::byte, kLineBytes> bytes;
  };

  template <class AnyCall>
  void run_channels(const AnyCall& call, const Call* peers) {
    const size_t lines = divide_up(call.scratch_bytes, kLineBytes);
    scratch_.resize(std::max(scratch_.size(), lines * call.geometry.channels.value));
    threads_.run(call.geometry.channels.value, [&](int channel) {
      cpu::Team team(channel, reinterpret_cast<std::byte*>(scratch_.data() + channel * lines), peers);
      run(team, call);
      cpu::finish_stores();
    });
  }

  Windows windows_;
  std::unique_ptr<Report> report_ = std::make_unique<Report>();
  std::vector<Line> scratch_;
  cpu::Threads threads_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace expertway
