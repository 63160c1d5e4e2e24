// What differs between devices on the host side.
#pragma once

#include <memory>
#include <vector>

#include "core/calls.hpp"
#include "memory/windows.hpp"

namespace expertway {

struct Capabilities {
  int default_channels;
  int max_channels;
  int scratch_bytes;
  // The slot bytes per round that the benchmarks found fastest.
  int dispatch_round_bytes;
  int combine_round_bytes;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend(Backend&&) = delete;
  Backend& operator=(const Backend&) = delete;
  Backend& operator=(Backend&&) = delete;
  virtual ~Backend() = default;

  /// Collective. Maps the windows, and finds what this rank's share of the device can do.
  virtual Capabilities connect(const Group& group, size_t window_bytes) = 0;
  [[nodiscard]] virtual const Windows& windows() const = 0;
  [[nodiscard]] virtual Report* report() const = 0;

  // Calls run in the order of their launches, whatever their streams.
  virtual void launch(const Call& call, Stream stream) = 0;
  virtual void launch(const DispatchCall& call, Stream stream) = 0;
  virtual void launch(const CombineCall& call, Stream stream) = 0;
  virtual void launch(const CountCall& call, Stream stream) = 0;

  virtual void allocate(Tensor& tensor, Stream stream) = 0;
  [[nodiscard]] virtual bool capturing(Stream stream) const = 0;
  /// Whether a launch is still running. Throws if the device has failed.
  [[nodiscard]] virtual bool busy() const = 0;
  /// Waits for the launches so far, and for `stream`.
  virtual void synchronize(Stream stream) = 0;
  /// From the window, once the launches so far have ended.
  virtual void read(void* to, const void* from, size_t bytes) = 0;
};

std::unique_ptr<Backend> make_cpu_backend();
std::unique_ptr<Backend> make_cuda_backend(Device device);

}  // namespace expertway
