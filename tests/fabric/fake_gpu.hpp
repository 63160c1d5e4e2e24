// A GPU whose memory is the host's. Its copies happen late, and it can be kept from ending a copy or a flush.
#pragma once

#include <fcntl.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <span>
#include <thread>

#include "mock_fabric.hpp"
#include "net/gpu.hpp"

namespace mock_fabric {

class FakeGpu : public expertway::net::Gpu {
 public:
  explicit FakeGpu(expertway::net::Visibility visibility) : visibility_(visibility) {}

  /// What a flush covers. To be set before anything is written to it.
  void set_memory(std::span<const std::byte> memory) { memory_ = memory; }

  void stall(bool stalled) {
    holding_ = false;
    stalled_ = stalled;
  }
  /// Whether the last `stall` has stopped anything.
  [[nodiscard]] bool holding() const { return holding_; }

  [[nodiscard]] int ordinal() const override { return 0; }
  [[nodiscard]] expertway::net::PciAddress pci_address() const override { return {.domain = 0xFFFF}; }
  [[nodiscard]] expertway::net::Visibility visibility() const override { return visibility_; }
  [[nodiscard]] std::shared_ptr<void> pin(size_t bytes) const override {
    constexpr size_t kPage = 4096;
    return {std::memset(std::aligned_alloc(kPage, (bytes / kPage + 1) * kPage), 0, bytes), std::free};
  }
  /// Only one kind has dma-bufs, so that both ways to register are used.
  [[nodiscard]] std::optional<int> export_dmabuf(void* /*data*/, size_t /*bytes*/) const override {
    if (visibility_ != expertway::net::Visibility::kAtOnce) return std::nullopt;
    return open("/dev/null", O_RDONLY | O_CLOEXEC);
  }
  [[nodiscard]] std::unique_ptr<expertway::net::Copier> make_copier() const override {
    return std::make_unique<Copier>(*this);
  }

 private:
  using Clock = std::chrono::steady_clock;

  class Copier : public expertway::net::Copier {
   public:
    explicit Copier(const FakeGpu& gpu) : gpu_(gpu) {}

    void start(void* to, const void* from, size_t bytes) override {
      copies_.push_back({to, from, bytes, Clock::now() + std::chrono::microseconds(100)});
    }

    uint64_t ended() override {
      if (copies_.empty() || gpu_.stops() || Clock::now() < copies_.front().due) return ended_;
      std::memcpy(copies_.front().to, copies_.front().from, copies_.front().bytes);
      copies_.pop_front();
      return ++ended_;
    }

    void flush() override {
      const auto deadline = Clock::now() + std::chrono::seconds(10);
      while (gpu_.stops() && Clock::now() < deadline) std::this_thread::sleep_for(std::chrono::microseconds(100));
      mock_fabric_flush(gpu_.memory_.data(), gpu_.memory_.size());
    }

   private:
    struct Copy {
      void* to;
      const void* from;
      size_t bytes;
      Clock::time_point due;
    };

    const FakeGpu& gpu_;
    std::deque<Copy> copies_;
    uint64_t ended_ = 0;
  };

  bool stops() const {
    if (!stalled_) return false;
    holding_ = true;
    return true;
  }

  expertway::net::Visibility visibility_;
  std::span<const std::byte> memory_;
  std::atomic<bool> stalled_ = false;
  mutable std::atomic<bool> holding_ = false;
};

}  // namespace mock_fabric
