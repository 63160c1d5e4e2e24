#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "memory.hpp"
#include "memory/windows.hpp"
#include "ranks.hpp"

namespace expertway::test {

/// Collective. The first `bytes` of this rank's window are zero, and every rank can write to every window's end.
inline void check_windows(const Group& group, const Windows& windows, size_t bytes, const Memory& memory = {}) {
  ASSERT_GE(windows.stride, bytes);
  const auto window = [&](int rank) { return windows.base + (rank * windows.stride); };
  const auto letter = [](int from, int to) { return 1 + (from * kMaxRanks) + to; };
  std::vector<char> contents(bytes, 1);
  memory.copy(contents.data(), window(group.rank), bytes);
  EXPECT_EQ(contents, std::vector<char>(bytes, 0));
  meet(group);

  const auto mailbox = [&](int from, int to) { return window(to) + bytes - ((from + 1) * sizeof(int)); };
  for (int peer = 0; peer < group.size; ++peer) {
    const int sent = letter(group.rank, peer);
    memory.copy(mailbox(group.rank, peer), &sent, sizeof(sent));
  }
  meet(group);
  for (int peer = 0; peer < group.size; ++peer) {
    int received = 0;
    memory.copy(&received, mailbox(peer, group.rank), sizeof(received));
    EXPECT_EQ(received, letter(peer, group.rank));
  }
}

}  // namespace expertway::test
