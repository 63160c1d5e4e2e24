// A GPU whose memory is the host's, and whose copies happen only some time after they were started.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <memory>
#include <stdexcept>
#include <thread>

#include "net/gpu.hpp"
#include "net/port.hpp"

namespace expertway::test {

class LateGpu final : public net::Gpu {
 public:
  [[nodiscard]] int ordinal() const override { return 0; }
  [[nodiscard]] net::PciAddress pci_address() const override { return {}; }
  [[nodiscard]] net::Visibility visibility() const override { return net::Visibility::kAtOnce; }
  [[nodiscard]] std::optional<int> export_dmabuf(void* /*data*/, size_t /*bytes*/) const override { return {}; }

  [[nodiscard]] std::shared_ptr<void> pin(size_t bytes) const override {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == sizeof(net::Board)) board = memory;
    return {memory, [bytes](void* pinned) { munmap(pinned, bytes); }};
  }

  [[nodiscard]] std::unique_ptr<net::Copier> make_copier() const override { return std::make_unique<Copier>(*this); }

  mutable void* board = nullptr;
  std::atomic<bool> paused = false;  // No copy ends meanwhile.
  std::atomic<bool> failing = false;
  mutable std::atomic<int> copies_started = 0;

 private:
  class Copier final : public net::Copier {
   public:
    explicit Copier(const LateGpu& gpu) : gpu_(gpu) {}

    void start(void* to, const void* from, size_t bytes) override {
      EXPECT_EQ(std::this_thread::get_id(), owner_);
      if (gpu_.failing) throw std::runtime_error("the GPU has fallen off the bus");
      copies_.push_back({to, from, bytes, Clock::now() + std::chrono::microseconds(500)});
      ++gpu_.copies_started;
    }

    uint64_t ended() override {
      if (gpu_.paused || copies_.empty() || Clock::now() < copies_.front().due) return ended_;
      std::memcpy(copies_.front().to, copies_.front().from, copies_.front().bytes);
      copies_.pop_front();
      return ++ended_;
    }

    void flush() override { ADD_FAILURE() << "staged bytes need no flush"; }

   private:
    using Clock = std::chrono::steady_clock;
    struct Copy {
      void* to;
      const void* from;
      size_t bytes;
      Clock::time_point due;
    };

    const LateGpu& gpu_;
    std::thread::id owner_ = std::this_thread::get_id();
    std::deque<Copy> copies_;
    uint64_t ended_ = 0;
  };
};

}  // namespace expertway::test
