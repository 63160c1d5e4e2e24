#include "cpu/threads.hpp"

namespace expertway::cpu {

void Threads::run(int count, const std::function<void(int)>& job, Interruption& interruption) {
  std::unique_lock lock(mutex_);
  for (auto index = static_cast<int>(threads_.size()) + 1; index < count; ++index) {
    threads_.emplace_back(
        [this, index, served = generation_](const std::stop_token& stop) { serve(stop, index, served); });
  }
  job_ = &job;
  count_ = count;
  running_ = count - 1;
  ++generation_;
  lock.unlock();
  if (count > 1) begun_.notify_all();
  job(0);
  lock.lock();
  while (!ended_.wait_for(lock, Interruption::kInterval, [&] { return running_ == 0; })) {
    lock.unlock();
    interruption.poll();
    lock.lock();
  }
}

void Threads::serve(const std::stop_token& stop, int index, uint64_t served) {
  std::unique_lock lock(mutex_);
  while (begun_.wait(lock, stop, [&] { return generation_ != served && index < count_; })) {
    served = generation_;
    const std::function<void(int)>& job = *job_;
    lock.unlock();
    job(index);
    lock.lock();
    if (--running_ == 0) ended_.notify_one();
  }
}

}  // namespace expertway::cpu
