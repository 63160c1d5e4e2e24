// Collective set-up, and windows in host memory.
#include "memory/windows.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>

#include "core/collective.hpp"
#include "memory/descriptors.hpp"
#include "memory/node.hpp"
#include "support/window_checks.hpp"

namespace expertway::test {
namespace {

constexpr size_t kBytes = 10'000;  // Not whole pages.

auto open_files() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

bool has_windows() {
  std::ifstream maps("/proc/self/maps");
  return std::string(std::istreambuf_iterator<char>(maps), {}).find("memfd:expertway") != std::string::npos;
}

TEST(Together, EveryRankLearnsTheCauseAndNotTheTimeoutThatFollowed) {
  run_ranks(Launch::kThreads, 4, [](const Group& group) {
    expect_error(ErrorCode::kMismatch, "rank 2: the {cause}", [&] {
      together(group, [&] {
        if (group.rank == 0) throw Error(ErrorCode::kTimeout, "an effect");
        if (group.rank == 2) throw Error(ErrorCode::kMismatch, "the {cause}");
      });
    });
  });
}

TEST(Together, CarriesOtherExceptionsAndLongMessages) {
  run_ranks(Launch::kThreads, 2, [](const Group& group) {
    expect_error(ErrorCode::kSystem, "rank 1: xxx", [&] {
      together(group, [&] {
        if (group.rank == 1) throw std::runtime_error(std::string(5000, 'x'));
      });
    });
  });
}

TEST(Descriptors, EveryRankGetsEveryRanksInOrder) {
  run_ranks(Launch::kProcesses, kMaxRanks, [](const Group& group) {
    Descriptor mine(memfd_create("test", 0));
    ASSERT_EQ(ftruncate(mine.number(), group.rank), 0);
    const std::vector<Descriptor> everyones = gather_descriptors(group, std::move(mine));
    ASSERT_EQ(std::ssize(everyones), group.size);
    for (int rank = 0; rank < group.size; ++rank) EXPECT_EQ(lseek(everyones[rank].number(), 0, SEEK_END), rank);
  });
}

TEST(Descriptors, ARankThatRunsOutOfThemFailsEveryRank) {
  run_ranks(Launch::kProcesses, 3, [](const Group& group) {
    Descriptor mine(memfd_create("test", 0));
    const auto room_for_the_socket = static_cast<rlim_t>(Descriptor(dup(mine.number())).number()) + 1;
    const rlimit limit{room_for_the_socket, room_for_the_socket};
    if (group.rank == 1) setrlimit(RLIMIT_NOFILE, &limit);
    expect_error(ErrorCode::kSystem, "rank 1: could not receive", [&] { gather_descriptors(group, std::move(mine)); });
  });
}

TEST(Node, HostsAndNamespacesAreApartUnlessAFabricJoinsThem) {
  const Place here{.node = {}, .host = {"a"}, .boot_id = {"1"}, .network_namespace = {"net:[1]"}};
  Place other_host = here;
  other_host.host = {"b"};
  require_one_node({here, other_host}, /*fabric=*/false);  // A container with its own host name.
  other_host.boot_id = {"2"};
  require_one_node({here, other_host}, /*fabric=*/true);
  expect_error(ErrorCode::kSystem, "different hosts, a and b", [&] { require_one_node({here, other_host}, false); });
  Place container = here;
  container.network_namespace = {"net:[2]"};
  expect_error(ErrorCode::kSystem, "network namespaces", [&] { require_one_node({here, container}, false); });
}

TEST(HostWindows, ProcessesReachEachOther) {
  for (const int ranks : {1, 2, 5, kMaxRanks}) {
    run_ranks(Launch::kProcesses, ranks,
              [](const Group& group) { check_windows(group, map_host_windows(group, kBytes), kBytes); });
  }
}

TEST(HostWindows, ThreadsShareOneMappingPerExchange) {
  run_ranks(Launch::kThreads, 4, [](const Group& group) {
    const Windows first = map_host_windows(group, kBytes);
    const Windows second = map_host_windows(group, kBytes);
    EXPECT_EQ(gather(group, first.base), std::vector(group.size, first.base));
    check_windows(group, first, kBytes);
    check_windows(group, second, kBytes);
  });
}

TEST(HostWindows, OutliveTheRankThatMadeThem) {
  run_ranks(Launch::kProcesses, 2, [](const Group& group) {
    const Windows windows = map_host_windows(group, kBytes);
    if (group.rank == 0) {
      windows.base[0] = std::byte{7};
      _exit(0);
    }
    EXPECT_THROW(meet(group), std::runtime_error);  // Once rank 0's process has ended.
    EXPECT_EQ(windows.base[0], std::byte{7});
  });
}

TEST(HostWindows, HoldNoDescriptorAndAreUnmappedOnRelease) {
  run_ranks(Launch::kProcesses, 3, [](const Group& group) {
    const auto before = open_files();
    Windows windows = map_host_windows(group, kBytes);
    EXPECT_EQ(open_files(), before);
    EXPECT_TRUE(has_windows());
    windows = {};
    EXPECT_FALSE(has_windows());
  });
}

TEST(HostWindows, LackOfMemoryIsAnErrorOnEveryRank) {
  run_ranks(Launch::kProcesses, 2, [](const Group& group) {
    expect_error(ErrorCode::kSystem, "need 1125899906842624 bytes", [&] { map_host_windows(group, 1ULL << 50U); });
    check_windows(group, map_host_windows(group, kBytes), kBytes);
  });
}

TEST(HostWindows, RanksOfDifferentNodesAreRefused) {
  run_ranks(Launch::kProcesses, 3, [](const Group& group) {
    setenv("EXPERTWAY_NODE", group.rank == 2 ? "west" : "east", 1);
    expect_error(ErrorCode::kSystem,
                 "ranks 0 and 2 cannot map each other's memory: their EXPERTWAY_NODE is 'east' and 'west'",
                 [&] { map_host_windows(group, kBytes); });
  });
}

}  // namespace
}  // namespace expertway::test
