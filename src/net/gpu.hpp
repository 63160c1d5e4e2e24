// What the proxy needs from a GPU whose memory holds its region.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

namespace expertway::net {

struct PciAddress {
  unsigned domain = 0;
  unsigned bus = 0;
  unsigned device = 0;
  unsigned function = 0;

  friend auto operator<=>(const PciAddress&, const PciAddress&) = default;
};

/// What it takes for a NIC's writes to become visible to every GPU that reads the region.
enum class Visibility : uint8_t {
  kAtOnce,
  kAfterFlush,
  kNever,  // The NIC must not touch the GPU's memory: the bytes go through pinned host memory.
};

class Gpu {
 public:
  Gpu() = default;
  Gpu(const Gpu&) = delete;
  Gpu(Gpu&&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  Gpu& operator=(Gpu&&) = delete;
  virtual ~Gpu() = default;

  [[nodiscard]] virtual int ordinal() const = 0;
  [[nodiscard]] virtual PciAddress pci_address() const = 0;
  [[nodiscard]] virtual Visibility visibility() const = 0;
  /// Zero-filled host memory that kernels can reach at the same address.
  [[nodiscard]] virtual std::shared_ptr<void> pin(size_t bytes) const = 0;
  /// A dma-buf descriptor of page-aligned memory, which the caller closes. None if the driver cannot make one.
  [[nodiscard]] virtual std::optional<int> export_dmabuf(void* data, size_t bytes) const = 0;
  /// Makes the NIC writes that have arrived visible. It blocks, and is for the proxy's threads.
  virtual void flush() const = 0;
};

}  // namespace expertway::net
