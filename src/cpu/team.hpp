// One thread as a Team (core/team.hpp): a single warp of a single lane, whose pieces are whole rows.
#pragma once

#include <chrono>
#include <cstring>

#include "core/progress.hpp"
#include "cpu/backoff.hpp"
#include "cpu/interruption.hpp"
#include "cpu/pieces.hpp"

namespace expertway::cpu {

class Team {
 public:
  static constexpr int kWarps = 1;
  static constexpr int kLanes = 1;
  static constexpr bool kTailWithRow = true;
  static constexpr bool kExtras = true;
  static constexpr bool kCrosses = false;

  /// `call` is null for a launch that involves no peer.
  Team(int channel, std::byte* scratch, const Call* call, Interruption* interruption = nullptr)
      : channel_(channel), scratch_(scratch), call_(call), interruption_(interruption) {}

  [[nodiscard]] int channel() const { return channel_; }
  static int warp() { return 0; }
  static int thread() { return 0; }
  static int threads() { return 1; }
  static int warps() { return 1; }
  static int lane() { return 0; }
  template <class T>
  [[nodiscard]] T* scratch(Scratch<T> array) const {
    return reinterpret_cast<T*>(scratch_ + array.offset);
  }

  static bool sync(bool ok) { return ok; }
  static void sync_lanes() {}
  static int add(int32_t* counter) { return (*counter)++; }
  static uint32_t ballot(bool value) { return value ? 1 : 0; }
  static int least(int value) { return value; }
  static int most(int value) { return value; }
  template <class T>
  static T last(T value) {
    return value;
  }
  template <class T>
  static T running_sum(T value) {
    return value;
  }

  void connect(ProgressLine line) { own_line_ = line; }
  void announce(Progress progress) const { own_line_.post(*this, *call_, progress); }
  void watch(ProgressLine line, bool /*to_the_end*/) { watched_line_ = line; }
  [[nodiscard]] ProgressLine watched_line() const { return watched_line_; }
  [[nodiscard]] Progress slowest() const {
    return watched_line_.offset == 0 ? Progress{} : watched_line_.slowest(*this, *call_);
  }

  void note(const Fault& fault) {
    if (!has_fault_) fault_ = fault;
    has_fault_ = true;
  }
  [[nodiscard]] bool has_fault() const { return has_fault_; }
  [[nodiscard]] Fault fault() const { return fault_; }

  bool pause(uint32_t spins) {
    if (!back_off(spins)) return false;
    if (interruption_ != nullptr && interruption_->poll()) note({Problem::kInterrupted, 0, 0, 0, 0});
    return true;
  }
  static int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  static void no_more_waits() {}

  template <class Target, class Meanwhile>
  static void copy(Copy kind, const std::byte* from, Range bytes, int targets, Target target, Meanwhile meanwhile) {
    meanwhile();
    for (int nth = 0; nth < targets; ++nth) {
      copy_row(target(nth) + bytes.first, from + bytes.first, bytes.count, kind == Copy::kToLargeOutput);
    }
  }

  static void cast(const DispatchCall& call, std::byte* slot, std::byte* scales, const std::byte* row, Range bytes) {
    cast_piece(call, slot, scales, row, bytes);
  }

  void sum(const CombineCall& call, Copy kind, std::byte* to, Range bytes, const Term* terms, int count) {
    sum_.run(call, kind, to, bytes, std::span(terms, count));
  }

  void sum_plain(DType dtype, Copy kind, std::byte* to, Range bytes, const Term* terms, int count) {
    sum_.run_plain(dtype, kind, to, bytes, std::span(terms, count));
  }

  static void finish_stores() { cpu::finish_stores(); }

  static void fill(std::byte* to, Range bytes, uint8_t value) { std::memset(to + bytes.first, value, bytes.count); }

  // A CPU's cache needs no hint.
  static void forget(const Term* /*terms*/, int /*count*/, Range /*bytes*/) {}

 private:
  int channel_;
  std::byte* scratch_;
  const Call* call_;
  Interruption* interruption_;
  Fault fault_{};
  bool has_fault_ = false;
  ProgressLine own_line_{};
  ProgressLine watched_line_{};
  PieceSum sum_;
};

}  // namespace expertway::cpu
