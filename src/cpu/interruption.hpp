// Lets a caller that waits for a peer give up, as on Ctrl-C.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

namespace expertway::cpu {

/// For one launch, whose caller creates it.
class Interruption {
 public:
  static constexpr std::chrono::milliseconds kInterval{50};

  explicit Interruption(const std::function<bool()>& ask) : ask_(ask) {}

  /// By any thread that waits. Only the caller asks, and only once it has waited for a while.
  bool poll() {
    if (ask_ && std::this_thread::get_id() == caller_ && !happened()) {
      const Clock::time_point now = Clock::now();
      if (due_ != Clock::time_point{} && now < due_) return false;
      if (due_ != Clock::time_point{}) happened_.store(ask_(), std::memory_order_relaxed);
      due_ = now + kInterval;
    }
    return happened();
  }

  [[nodiscard]] bool happened() const { return happened_.load(std::memory_order_relaxed); }

 private:
  using Clock = std::chrono::steady_clock;

  const std::function<bool()>& ask_;
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point due_;
  std::atomic<bool> happened_ = false;
};

}  // namespace expertway::cpu
