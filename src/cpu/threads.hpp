#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/interruption.hpp"

namespace expertway::cpu {

/// Runs jobs that must all be running at once, since they wait for each other. A queue of tasks would not do.
class Threads {
 public:
  /// Calls `job(0)` here and `job(1 .. count - 1)` on kept threads, and returns when all have.
  void run(int count, const std::function<void(int)>& job, Interruption& interruption);

 private:
  void serve(const std::stop_token& stop, int index, uint64_t served);

  std::mutex mutex_;
  std::condition_variable_any begun_;
  std::condition_variable ended_;
  const std::function<void(int)>* job_ = nullptr;
  int count_ = 0;
  int running_ = 0;
  uint64_t generation_ = 0;
  std::vector<std::jthread> threads_;  // Last, so that they stop before the rest is destroyed.
};

}  // namespace expertway::cpu
