// A GPU whose memory is the host's.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "net/gpu.hpp"
#include "net/port.hpp"
#include "net_link.hpp"

namespace expertway::test {

class FakeGpu final : public net::Gpu {
 public:
  explicit FakeGpu(net::Visibility visibility = net::Visibility::kAtOnce) : visibility_(visibility) {}

  [[nodiscard]] int ordinal() const override { return 0; }
  [[nodiscard]] net::PciAddress pci_address() const override { return {}; }
  [[nodiscard]] net::Visibility visibility() const override { return visibility_; }

  /// Only one kind has dma-bufs, so that both ways to register are used.
  [[nodiscard]] std::optional<int> export_dmabuf(void* /*data*/, size_t /*bytes*/) const override {
    if (visibility_ != net::Visibility::kAtOnce) return std::nullopt;
    return open("/dev/null", O_RDONLY | O_CLOEXEC);
  }

  [[nodiscard]] std::shared_ptr<void> pin(size_t bytes) const override {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    (bytes == sizeof(net::Board) ? board : mirror) = memory;
    return {memory, [bytes](void* pinned) { munmap(pinned, bytes); }};
  }

  void flush() const override {
    ++flushes_started;
    await([&] { return !paused; });
    const std::scoped_lock lock(mutex_);
    on_flush_();
  }

  void on_flush(std::function<void()> action) {
    const std::scoped_lock lock(mutex_);
    on_flush_ = std::move(action);
  }

  mutable void* board = nullptr;
  mutable void* mirror = nullptr;
  std::atomic<bool> paused = false;  // No flush ends meanwhile.
  mutable std::atomic<int> flushes_started = 0;

 private:
  net::Visibility visibility_;
  mutable std::mutex mutex_;  // The action is set while the proxy's threads run.
  std::function<void()> on_flush_ = [] {};
};

}  // namespace expertway::test
