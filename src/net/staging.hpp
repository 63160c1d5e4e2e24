// One thread's steps between what the NICs see and what the kernels see. For host memory there are none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "net/hub.hpp"

namespace expertway::net {

class Staging {
 public:
  explicit Staging(const Hub& hub)
      : gpu_(hub.config.gpu.get()),
        region_(hub.config.region),
        mirror_(hub.staged() ? hub.exposed() : nullptr),
        flushes_(gpu_ != nullptr && !hub.staged() && gpu_->visibility() == Visibility::kAfterFlush) {}

  // By the thread that uses it, first and last.
  void open() {
    if (mirror_ != nullptr || flushes_) copier_ = gpu_->make_copier();
  }
  void close() { copier_.reset(); }

  // The bytes are in place once `ended` has reached the result.
  uint64_t copy_out(uint64_t offset, uint64_t bytes) { return copy(mirror_, region_, offset, bytes); }
  uint64_t copy_in(uint64_t offset, uint64_t bytes) { return copy(region_, mirror_, offset, bytes); }

  uint64_t ended() {
    if (ended_ < started_) ended_ = copier_->ended();
    return ended_;
  }
  [[nodiscard]] bool copying() const { return ended_ < started_; }

  /// Lets the kernels see what the NICs have written straight to the GPU.
  void flush() {
    if (flushes_) copier_->flush();
  }

 private:
  uint64_t copy(std::byte* to, const std::byte* from, uint64_t offset, uint64_t bytes) {
    if (mirror_ == nullptr || bytes == 0) return 0;
    copier_->start(to + offset, from + offset, bytes);
    return ++started_;
  }

  const Gpu* gpu_;
  std::byte* region_;
  std::byte* mirror_;
  bool flushes_;
  std::unique_ptr<Copier> copier_;
  uint64_t started_ = 0;
  uint64_t ended_ = 0;
};

}  // namespace expertway::net
