#include "scheduler.hpp"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "cpu/backoff.hpp"

// ThreadSanitizer's interface. Not every compiler has the header, and only a sanitized build calls these.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {
void* __tsan_get_current_fiber();
void* __tsan_create_fiber(unsigned flags);
void __tsan_destroy_fiber(void* fiber);
void __tsan_switch_to_fiber(void* fiber, unsigned flags);
void __tsan_acquire(void* address);
void __tsan_release(void* address);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace expertway::test::block {
namespace {

constexpr bool kSanitized = THREAD_SANITIZER;
constexpr unsigned kSwitchOrdersNothing = 1;
constexpr size_t kStackBytes = 64 << 10;
constexpr int kMostLanes = 32;

/// A place to go on from. `swapcontext` would do, but it makes a system call at every switch.
struct Context {
  std::array<void*, 5> registers{};
  void* sanitizer = nullptr;
};

[[noreturn, gnu::noinline]] void jump(Context& to) { __builtin_longjmp(to.registers.data(), 1); }

/// `start` is for a fiber's first turn.
[[gnu::noinline]] void switch_context(Context& from, Context& to, const ucontext_t* start = nullptr) {
  if (__builtin_setjmp(from.registers.data()) != 0) return;
  if constexpr (kSanitized) __tsan_switch_to_fiber(to.sanitizer, kSwitchOrdersNothing);
  if (start != nullptr) setcontext(start);
  jump(to);
}

/// Tells ThreadSanitizer that what came before every `arrive` is before what follows a `leave`.
struct Edge {
  void arrive() {
    if constexpr (kSanitized) __tsan_release(this);
  }
  void leave() {
    if constexpr (kSanitized) __tsan_acquire(this);
  }
};

enum class Stop : uint8_t { kStumble, kPause, kLanes, kBarrier, kEnd };

struct Fiber {
  Context context;
  std::unique_ptr<std::byte[]> stack;  // NOLINT(*-avoid-c-arrays)
  const void* first_frame = nullptr;
  int thread = 0;
  bool strayed = false;
  // Why it last stopped.
  Stop stop = Stop::kEnd;
  uint64_t place = 0;
  int64_t value = 0;
  int barrier = 0;
  int expected = 0;
};

struct Meeting {
  std::vector<Fiber*> present;
  std::array<int64_t, kMostLanes> values{};
  // Two in turn, so that a thread that leaves late learns nothing from one that has already come back.
  std::array<Edge, 2> edges;
  int held = 0;
};

/// The fibers only note why they stop. All else happens outside them.
class Scheduler {
 public:
  Scheduler() = default;
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() {
    if constexpr (kSanitized) {
      for (Fiber& fiber : fibers_) __tsan_destroy_fiber(fiber.context.sanitizer);
    }
  }

  void run(Grid grid, const std::function<void(int)>& body, const std::function<void()>& between) {
    lanes_ = grid.lanes;
    slow_ = grid.slow;
    body_ = &body;
    random_.seed(grid.seed);
    warps_.resize(grid.warps);
    const int threads = grid.warps * grid.lanes;
    while (std::ssize(fibers_) < threads) add_fiber();
    std::vector<Fiber*> all(threads);
    for (int thread = 0; thread < threads; ++thread) all[thread] = &fibers_[thread];
    launch_.arrive();
    resume(all);

    int ended = 0;
    uint32_t pauses = 0;  // In a row.
    while (!ready_.empty()) {
      current_ = ready_.front();
      ready_.pop_front();
      switch_context(outside_, current_->context);
      ended += current_->stop == Stop::kEnd ? 1 : 0;
      pauses = current_->stop == Stop::kPause ? pauses + 1 : 0;
      settle(*current_);
      const bool idle = pauses > 0 && pauses % ready_.size() == 0;
      if (idle || one_in(4 * lanes_)) between();
      // A turn of every fiber takes as long as many turns of one thread.
      if (idle) cpu::back_off(1024 * (pauses / ready_.size()));
      // Other channels, other ranks and the proxy get to act on what the first warps have done without the last.
      if (pauses == 0 && one_in(64 * threads)) std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    if (ended < threads) fail("threads wait for others that have ended, or that wait at another barrier");
    end_.leave();
  }

  [[nodiscard]] Fiber& current() const { return *current_; }
  Meeting& warp() { return warps_[current_->thread / lanes_]; }
  Meeting& barrier(int id) { return barriers_[id]; }

  void stop(Stop why) {
    current_->stop = why;
    switch_context(current_->context, outside_);
  }

  void meet(Stop kind, Meeting& meeting, int64_t value, bool orders) {
    current_->value = value;
    current_->place = place();
    current_->strayed = false;
    Edge& edge = meeting.edges[meeting.held % 2];
    if (orders) edge.arrive();
    stop(kind);
    if (orders) edge.leave();
  }

 private:
  static void serve();

  void add_fiber() {
    Fiber& fiber = fibers_.emplace_back();
    fiber.thread = static_cast<int>(fibers_.size()) - 1;
    fiber.stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);  // NOLINT(*-avoid-c-arrays)
    if constexpr (kSanitized) {
      outside_.sanitizer = __tsan_get_current_fiber();
      fiber.context.sanitizer = __tsan_create_fiber(0);
    }
    ucontext_t start{};
    getcontext(&start);
    start.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
    makecontext(&start, serve, 0);
    current_ = &fiber;
    switch_context(outside_, fiber.context, &start);
  }

  /// A hash of the calls that led here, as far up as they keep frame pointers.
  [[nodiscard]] uint64_t place() const {
    struct Frame {
      const Frame* caller;
      uint64_t return_address;
    };
    uint64_t hash = 0;
    const auto* frame = static_cast<const Frame*>(__builtin_frame_address(0));
    for (const void* below = nullptr; frame > below && frame < current_->first_frame; frame = frame->caller) {
      hash = (hash * 1000003) + frame->return_address;
      below = frame;
    }
    return hash;
  }

  bool one_in(int number) { return random_() % number == 0; }

  void settle(Fiber& fiber) {
    if (fiber.stop == Stop::kPause || (fiber.stop == Stop::kStumble && one_in(8))) return ready_.push_back(&fiber);
    if (fiber.stop == Stop::kStumble) return ready_.push_front(&fiber);
    // A barrier, too, is one instruction for the whole warp.
    Meeting& lanes = warp();
    lanes.present.push_back(&fiber);
    if (fiber.stop != lanes.present[0]->stop || (fiber.stop != Stop::kEnd && fiber.place != lanes.present[0]->place)) {
      fail("the lanes of a warp are at different barriers or collectives, or only some have ended");
    }
    if (std::ssize(lanes.present) < lanes_) return;
    if (fiber.stop == Stop::kLanes) {
      for (const Fiber* lane : lanes.present) lanes.values[lane->thread % lanes_] = lane->value;
      ++lanes.held;
      resume(lanes.present);
    } else if (fiber.stop == Stop::kBarrier) {
      arrive(barrier(fiber.barrier), lanes.present);
    }
    lanes.present.clear();
  }

  void arrive(Meeting& meeting, const std::vector<Fiber*>& lanes) {
    std::vector<Fiber*>& present = meeting.present;
    present.insert(present.end(), lanes.begin(), lanes.end());
    if (lanes[0]->expected != present[0]->expected) fail("warps disagree about the size of a barrier");
    if (std::ssize(present) < present[0]->expected) return;
    const bool all = std::ranges::all_of(present, [](const Fiber* fiber) { return fiber->value != 0; });
    for (Fiber* fiber : present) {
      if (all && fiber->place != present[0]->place) fail("warps passed a barrier from different places");
      fiber->value = all ? 1 : 0;
    }
    ++meeting.held;
    if (slow_) std::this_thread::sleep_for(std::chrono::milliseconds(4));
    resume(present);
    present.clear();
  }

  /// Whole warps. They mostly go before those that are ready, and so get further ahead.
  void resume(std::span<Fiber*> fibers) {
    std::vector<std::span<Fiber*>> warps;
    for (size_t first = 0; first < fibers.size(); first += lanes_) warps.push_back(fibers.subspan(first, lanes_));
    std::shuffle(warps.begin(), warps.end(), random_);
    for (const std::span<Fiber*> lanes : warps) {
      std::shuffle(lanes.begin(), lanes.end(), random_);
      ready_.insert(one_in(8) ? ready_.end() : ready_.begin(), lanes.begin(), lanes.end());
    }
  }

  std::deque<Fiber> fibers_;  // Kept from launch to launch.
  std::deque<Fiber*> ready_;
  std::vector<Meeting> warps_;
  std::array<Meeting, kBarriers> barriers_;
  Edge launch_;
  Edge end_;
  Context outside_;
  Fiber* current_ = nullptr;
  const std::function<void(int)>* body_ = nullptr;
  std::minstd_rand random_;
  int lanes_ = 0;
  bool slow_ = false;
};

thread_local Scheduler scheduler;

void Scheduler::serve() {
  scheduler.current().first_frame = __builtin_frame_address(0);
  while (true) {
    scheduler.stop(Stop::kEnd);
    scheduler.launch_.leave();
    scheduler.current().strayed = false;
    (*scheduler.body_)(scheduler.current().thread);
    scheduler.end_.arrive();
  }
}

}  // namespace

void run(Grid grid, const std::function<void(int)>& body, const std::function<void()>& between) {
  scheduler.run(grid, body, between);
}

bool barrier(int id, int threads, bool value) {
  Fiber& fiber = scheduler.current();
  fiber.barrier = id;
  fiber.expected = threads;
  scheduler.meet(Stop::kBarrier, scheduler.barrier(id), value ? 1 : 0, true);
  return fiber.value != 0;
}

void sync_lanes() { scheduler.meet(Stop::kLanes, scheduler.warp(), 0, true); }

const int64_t* share_among_lanes(int64_t value) {
  scheduler.meet(Stop::kLanes, scheduler.warp(), value, false);
  return scheduler.warp().values.data();
}

void pause() {
  scheduler.current().strayed = true;
  scheduler.stop(Stop::kPause);
}

void stumble() { scheduler.stop(Stop::kStumble); }

bool has_strayed() { return scheduler.current().strayed; }

void fail(const char* message) {
  std::fprintf(stderr, "simulated block: %s\n", message);
  std::abort();
}

}  // namespace expertway::test::block
