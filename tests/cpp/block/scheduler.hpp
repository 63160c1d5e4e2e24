// A thread block's threads as fibers of the calling thread. They take turns in a random order, in which a warp usually
// runs as far ahead of the others as the barriers let it. ThreadSanitizer sees each as a thread of its own.
//
// The process ends with a message if a warp's lanes part ways, if a barrier is passed from different places, or if
// threads wait for one that has ended.
#pragma once

#include <cstdint>
#include <functional>

namespace expertway::test::block {

inline constexpr int kBarriers = 4;

struct Grid {
  int warps;
  int lanes;
  uint32_t seed;
  bool slow = false;  // It sleeps after every barrier.
};

/// Calls `body(thread)` on every fiber, and `between()` outside them every now and then.
void run(Grid grid, const std::function<void(int)>& body, const std::function<void()>& between);

// The rest are for the fibers.

/// Returns whether all of the `threads` passed true. Warps may come from different places only if some did not.
bool barrier(int id, int threads, bool value);
void sync_lanes();
/// Every lane's value, until the next such call. Like a shuffle, it does not order accesses to memory.
const int64_t* share_among_lanes(int64_t value);
/// One turn of a wait.
void pause();
/// Lets other threads overtake this one, at times.
void stumble();
/// Whether this lane has waited since its warp last met.
bool has_strayed();

[[noreturn]] void fail(const char* message);

}  // namespace expertway::test::block
