// What differs between devices on the host side.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/calls.hpp"
#include "core/map_call.hpp"
#include "cross/crossing.hpp"
#include "memory/windows.hpp"
#include "net/gpu.hpp"
#include "transfer/call.hpp"

namespace expertway {

// Beyond this an output will not stay in a CPU's cache, and is better written around it.
inline constexpr int64_t kLargeOutputBytes = 32 << 20;

struct Capabilities {
  int default_channels;
  int max_channels;
  int scratch_bytes;
  // The slot bytes that a round fills, over all channels and at most for one. Longer rounds cost fewer flags, but
  // the ring must stay in cache.
  int round_bytes;
  int most_channel_round_bytes;
  PieceSizes streaming_pieces;
  PieceSizes decode_pieces;

  [[nodiscard]] int channel_round_bytes(int channels) const {
    return smaller(round_bytes / channels, most_channel_round_bytes);
  }
  [[nodiscard]] const PieceSizes& pieces(const RoutedCall& call) const {
    return call.decode ? decode_pieces : streaming_pieces;
  }
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend(Backend&&) = delete;
  Backend& operator=(const Backend&) = delete;
  Backend& operator=(Backend&&) = delete;
  virtual ~Backend() = default;

  /// Collective. Gives each rank memory that its node maps.
  virtual Windows share(const Group& group, const std::vector<int>& nodes, size_t bytes) = 0;
  /// The same for memory that a caller may keep after the backend has gone. Launches can also read the host's.
  virtual Windows share_storage(const Group& group, const std::vector<int>& nodes, size_t bytes, bool on_host) = 0;
  /// They last until the launches have ended.
  virtual void keep(Windows windows) = 0;
  /// Collective. What this rank's share of the device can do.
  virtual Capabilities capabilities(const Group& group) = 0;
  /// Before any launch that crosses nodes. Returns what the proxy needs in order to reach a GPU's window, or null.
  virtual std::shared_ptr<net::Gpu> prepare_crossing() = 0;
  /// Before any launch of that task, or of a meeting.
  virtual void prepare_transfers(Task task, bool crossing) = 0;
  [[nodiscard]] virtual const Windows& windows() const = 0;
  [[nodiscard]] virtual Report* report() const = 0;

  /// Whether the decode kernels can run a call in which no rank has over `max_tokens`. It looks only at what the ranks
  /// must agree on, so all get the same answer.
  [[nodiscard]] virtual bool decodes(const RoutedCall& call, int experts, int64_t max_tokens) const = 0;

  // Calls run in the order of their launches, whatever their streams. A `kInterrupt` does not wait its turn.
  virtual void launch(const Call& call, Stream stream) = 0;
  virtual void launch(const DispatchCall& call, Stream stream) = 0;
  virtual void launch(const CombineCall& call, Stream stream) = 0;
  virtual void launch(const CountCall& call, Stream stream) = 0;
  virtual void launch(const MapCall& call, Stream stream) = 0;
  virtual void launch(const TransferCall& call, Stream stream) = 0;
  virtual void launch(const Crossed<Call>& call, Stream stream) = 0;
  virtual void launch(const Crossed<DispatchCall>& call, Stream stream) = 0;
  virtual void launch(const Crossed<CombineCall>& call, Stream stream) = 0;
  virtual void launch(const Crossed<TransferCall>& call, Stream stream) = 0;
  /// Takes its turn among the launches. A GPU uses its copy engines.
  virtual void copy(std::byte* to, const std::byte* from, size_t bytes, Stream stream) = 0;

  virtual void allocate(Tensor& tensor, Stream stream) = 0;
  [[nodiscard]] virtual bool capturing(Stream stream) const = 0;
  /// Whether a launch, or anything on `stream`, is still running. Throws if the device has failed.
  [[nodiscard]] virtual bool busy(std::optional<Stream> stream) const = 0;
  /// Waits for all work, graph replays on any stream too.
  virtual void synchronize_device() = 0;
  /// From the window, once the launches so far have ended.
  virtual void read(void* to, const void* from, size_t bytes) = 0;
  /// To the window, while no launch is running.
  virtual void write(void* to, const void* from, size_t bytes) = 0;
};

std::unique_ptr<Backend> make_cpu_backend(std::function<bool()> interrupted);
std::unique_ptr<Backend> make_cuda_backend(Device device);

}  // namespace expertway
