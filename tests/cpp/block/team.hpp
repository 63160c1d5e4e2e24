// A thread of a simulated block as a Team (core/team.hpp). It follows cuda/team.cuh and cuda/signals.cuh.
#pragma once

#include <algorithm>
#include <atomic>
#include <numeric>

#include "cpu/team.hpp"
#include "mover.hpp"

namespace expertway::test::block {

/// What a block's threads share, and the work of the two warps that only carry progress flags.
struct Shared {
  /// Those warps run when the scheduler lets them, so flags lag, and several steps may go out as one.
  void carry_flags(const Call& call) {
    const cpu::Team one_lane(channel, nullptr, &call);
    Progress all{Progress::kAll, Progress::kAll};
    for (const uint64_t& word : std::span(reached).first(warps)) {
      // Takes over the warp's accesses to slots. Partner: `Team::announce`.
      const Progress one = Progress::unpack(load_acquire(&word));
      all = {std::min(all.sent, one.sent), std::min(all.received, one.received)};
    }
    if (all.pack() != posted) own_line.post(one_lane, call, all);
    posted = all.pack();

    // Makes `watched_line` readable. Partner: `Team::watch`.
    if (load_acquire(&watching) == 0 || (!to_the_end && Progress::unpack(slowest).sent == Progress::kAll)) return;
    const uint64_t seen = watched_line.slowest(one_lane, call).pack();
    // Hands on what was acquired from the peers. Partner: `Team::slowest`.
    if (seen != slowest) store_release(&slowest, seen);
  }

  int channel;
  int warps;
  std::byte* scratch;
  bool aligned;

  std::array<uint64_t, cuda::kWorkerWarps> reached{};
  uint64_t posted = 0;
  uint64_t slowest = 0;
  uint64_t watching = 0;
  bool to_the_end = false;
  std::atomic<bool> has_fault = false;
  Fault first_fault{};
  ProgressLine own_line{};
  ProgressLine watched_line{};
};

template <int kTeamWarps, int kWarpLanes>
class Team : public Mover<kWarpLanes> {
 public:
  static constexpr int kWarps = kTeamWarps;
  static constexpr int kLanes = kWarpLanes;
  static constexpr bool kCrosses = false;
  using Mover<kLanes>::lane;

  Team(Shared& shared, int thread)
      : Mover<kLanes>(thread % kLanes, shared.aligned), shared_(shared), warp_(thread / kLanes) {}

  [[nodiscard]] int channel() const { return shared_.channel; }
  [[nodiscard]] int warp() const { return warp_ - crew_.first; }
  [[nodiscard]] int warps() const { return crew_.count; }
  [[nodiscard]] int thread() const { return (warp() * kLanes) + lane(); }
  [[nodiscard]] int threads() const { return warps() * kLanes; }

  int split(int first_warps, int second_warps) {
    const std::array starts{0, first_warps, first_warps + second_warps, kWarps};
    const int crew = warp_ < starts[1] ? 0 : (warp_ < starts[2] ? 1 : 2);
    crew_ = {starts[crew], starts[crew + 1] - starts[crew]};
    barrier_ = 1 + crew;
    return crew;
  }
  void join() {
    crew_ = {0, kWarps};
    barrier_ = 0;
  }

  template <class T>
  [[nodiscard]] T* scratch(Scratch<T> array) const {
    return reinterpret_cast<T*>(shared_.scratch + array.offset);
  }

  bool sync(bool ok) const { return barrier(barrier_, threads(), ok); }
  static void sync_lanes() { block::sync_lanes(); }
  static int add(int32_t* counter) {
    stumble();
    return std::atomic_ref(*counter).fetch_add(1, std::memory_order_relaxed);
  }

  [[nodiscard]] uint32_t ballot(bool value) const {
    const auto bits = everyones(value ? int64_t{1} << lane() : 0);
    return static_cast<uint32_t>(std::reduce(bits.begin(), bits.end()));
  }
  static int least(int value) { return static_cast<int>(std::ranges::min(everyones(value))); }
  static int most(int value) { return static_cast<int>(std::ranges::max(everyones(value))); }
  template <class T>
  static T last(T value) {
    return static_cast<T>(everyones(value).back());
  }
  template <class T>
  [[nodiscard]] T running_sum(T value) const {
    const auto values = everyones(value).first(lane() + 1);
    return static_cast<T>(std::reduce(values.begin(), values.end()));
  }

  void connect(ProgressLine line) const { shared_.own_line = line; }
  void announce(Progress progress) const {
    sync_lanes();
    // Publishes this warp's accesses to slots. Partner: `Shared::carry_flags`.
    if (lane() == 0) store_release(&shared_.reached[warp_], progress.pack());
  }
  void watch(ProgressLine line, bool to_the_end) const {
    shared_.watched_line = line;
    shared_.to_the_end = to_the_end;
    // Publishes the line. Partner: `Shared::carry_flags`.
    store_release(&shared_.watching, 1);
  }
  [[nodiscard]] ProgressLine watched_line() const { return shared_.watched_line; }
  // Makes the slots up to that progress usable. Partner: `Shared::carry_flags`.
  [[nodiscard]] Progress slowest() const { return Progress::unpack(load_acquire(&shared_.slowest)); }

  void note(const Fault& fault) const {
    if (!shared_.has_fault.exchange(true, std::memory_order_relaxed)) shared_.first_fault = fault;
  }
  [[nodiscard]] bool has_fault() const { return shared_.has_fault.load(std::memory_order_relaxed); }
  [[nodiscard]] Fault fault() const {
    if (!has_fault()) fail("a fault is read though none was noted, and on a GPU it would hold anything");
    return shared_.first_fault;
  }

  static bool pause(uint32_t spins) {
    block::pause();
    return spins % 4 == 0;
  }
  static int64_t now_ns() { return cpu::Team::now_ns(); }
  static void no_more_waits() {}

 private:
  static std::span<const int64_t> everyones(int64_t value) { return {share_among_lanes(value), kLanes}; }

  Shared& shared_;
  int warp_;
  Range crew_{0, kWarps};
  int barrier_ = 0;
};

}  // namespace expertway::test::block
