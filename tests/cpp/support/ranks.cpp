#include "ranks.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstring>
#include <stdexcept>
#include <thread>
#include <vector>

#include "core/collective.hpp"

namespace expertway::test {
namespace {

/// An all-gather in memory that forked ranks share too.
class Board {
 public:
  explicit Board(int ranks) : ranks_(ranks) {}

  void all_gather(int rank, const void* mine, void* everyones, size_t bytes) {
    if (bytes * ranks_ > slots_.size()) throw std::length_error("the test's all-gather is too small");
    std::memcpy(&slots_[rank * bytes], mine, bytes);
    barrier();
    std::memcpy(everyones, slots_.data(), bytes * ranks_);
    barrier();
  }

  void abandon() { abandoned_ = true; }

 private:
  void barrier() {
    const int complete = ((arrivals_++ / ranks_) + 1) * ranks_;
    while (true) {
      const bool abandoned = abandoned_;  // Read first: a rank may arrive and then leave.
      if (arrivals_ >= complete) return;
      if (abandoned) throw std::runtime_error("another rank has left");
      std::this_thread::sleep_for(std::chrono::microseconds(50 * ranks_));
    }
  }

  int ranks_;
  std::atomic<int> arrivals_ = 0;
  std::atomic<bool> abandoned_ = false;
  std::array<std::byte, size_t{kMaxRanks} * 4096> slots_{};
};

void run_processes(int ranks, Board& board, const std::function<void(int)>& run) {
  std::fflush(nullptr);  // Otherwise each child would print what is buffered.
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      run(rank);
      std::exit(testing::Test::HasFailure() ? 1 : 0);
    }
  }
  for (int status = 0; wait(&status) > 0; board.abandon()) EXPECT_EQ(status, 0) << "a rank failed";
}

}  // namespace

void run_ranks(Launch launch, int ranks, const std::function<void(const Group&)>& body) {
  void* shared = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(shared, MAP_FAILED);
  Board& board = *new (shared) Board(ranks);

  const auto run = [&](int rank) {
    SCOPED_TRACE(testing::Message() << "rank " << rank << " of " << ranks);
    try {
      body({rank, ranks, [&](const void* mine, void* all, size_t bytes) { board.all_gather(rank, mine, all, bytes); }});
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
      board.abandon();
    }
  };
  if (launch == Launch::kProcesses) {
    run_processes(ranks, board, run);
  } else {
    std::vector<std::jthread> threads(ranks);
    for (int rank = 0; rank < ranks; ++rank) threads[rank] = std::jthread(run, rank);
  }
  munmap(shared, sizeof(Board));
}

void meet(const Group& group) { gather(group, 0); }

void expect_error(ErrorCode code, std::string_view text, const std::function<void()>& call) {
  try {
    call();
    ADD_FAILURE() << "expected an error that says: " << text;
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), code) << error.what();
    EXPECT_PRED_FORMAT2(testing::IsSubstring, std::string(text), error.what());
  }
}

}  // namespace expertway::test
