// Setting the proxy up over real tcp, and what it leaves behind.
#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "support/net_fake_gpu.hpp"
#include "support/net_link.hpp"
#include "support/net_tcp.hpp"
#include "support/ranks.hpp"

namespace expertway::test {
namespace {

using namespace std::chrono_literals;

class Connect : public OverTcp {};

std::vector<int> numbers_in(const char* folder) {
  std::vector<int> numbers;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    numbers.push_back(std::stoi(entry.path().filename()));
  return numbers;
}

void send_both_ways(const Group& group, const Link& link) {
  link.fill(0, 4096, group.rank);
  link.post(0, {1 - group.rank, 0, 1, 0, 4096, 4096});
  link.await_count(1 - group.rank, 0, 1);
  EXPECT_TRUE(link.holds(4096, 4096, 1 - group.rank));
  EXPECT_TRUE(link.proxy->drain()) << link.proxy->breakage();
}

TEST(Library, LeavesSignalHandlersAndTheEnvironmentAlone) {
  const auto state = [] {
    std::vector<std::string> entries;
    for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
    for (int number = 1; number <= SIGSYS; ++number) {
      struct sigaction action{};
      sigaction(number, nullptr, &action);
      entries.push_back(std::to_string(reinterpret_cast<uintptr_t>(action.sa_handler)));
    }
    return entries;
  };
  const std::vector<std::string> before = state();
  run_ranks(Launch::kThreads, 2, [](const Group& group) { send_both_ways(group, Link(group)); });
  EXPECT_TRUE(state() == before);
}

TEST_F(Connect, ListensOnLoopbackOnly) {
  run_ranks(Launch::kProcesses, 2, [](const Group& group) {
    const Link link(group);
    EXPECT_EQ(link.proxy->transport().nics, std::vector<std::string>{"lo"});
    std::vector<std::string> listening;
    for (const int descriptor : numbers_in("/proc/self/fd")) {
      int accepts = 0;
      socklen_t bytes = sizeof(accepts);
      if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &accepts, &bytes) != 0 || accepts == 0) continue;
      sockaddr_in address{};
      bytes = sizeof(address);
      getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &bytes);
      listening.emplace_back(address.sin_family == AF_INET ? inet_ntoa(address.sin_addr) : "another family");
    }
    EXPECT_EQ(listening, std::vector<std::string>{"127.0.0.1"});
  });
}

TEST_F(Connect, LeavesNoThreadOrDescriptor) {
  setenv("EXPERTWAY_PROXY_THREADS", "2", 1);
  run_ranks(Launch::kProcesses, 2, [](const Group& group) {
    send_both_ways(group, Link(group));  // Some libraries keep a descriptor or two for good.
    const size_t descriptors = numbers_in("/proc/self/fd").size();
    const size_t threads = numbers_in("/proc/self/task").size();
    for (int round = 0; round < 10; ++round) send_both_ways(group, Link(group));
    EXPECT_EQ(numbers_in("/proc/self/fd").size(), descriptors);
    await(
        [&] { return numbers_in("/proc/self/task").size() <= threads; });  // A joined thread is listed a little longer.
  });
}

TEST_F(Connect, AnIdleThreadGoesToSleep) {
  run_ranks(Launch::kProcesses, 2, [](const Group& group) {
    const Link link(group, {.gpu = group.rank == 0 ? std::make_shared<FakeGpu>() : nullptr});
    send_both_ways(group, link);
    // A thread that spins or yields never gives up its core of its own accord.
    const auto sleeps = [] {
      for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::ifstream status(task.path() / "status");
        std::string word;
        if (!(status >> word >> word) || word != "expertway-proxy") continue;
        while (status >> word && word != "voluntary_ctxt_switches:") continue;
        status >> word;
        return std::stol(word);
      }
      return 0L;
    };
    const int64_t before = sleeps();
    await([&] { return sleeps() >= before + 20; });
    meet(group);
  });
}

TEST_F(Connect, IsReadyOnReturnThoughOneRankIsSlow) {
  for (int slow = 0; slow < 2; ++slow) {
    run_ranks(Launch::kThreads, 2, [&](const Group& group) {
      Group slowed = group;
      slowed.all_gather = [&](const void* mine, void* everyones, size_t bytes) {
        group.all_gather(mine, everyones, bytes);
        if (group.rank == slow) std::this_thread::sleep_for(20ms);
      };
      send_both_ways(group, Link(slowed));
    });
  }
}

TEST_F(Connect, SaysOnceThatItFellBackToTcp) {
  unsetenv("EXPERTWAY_PROVIDER");
  if (std::filesystem::exists("/dev/infiniband") || std::filesystem::exists("/dev/cxi0")) {
    GTEST_SKIP() << "this machine has an RDMA device";
  }
  // A process of its own, in which nothing has been said yet.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto connect_twice = [] {
    for (int round = 0; round < 2; ++round) run_ranks(Launch::kThreads, 2, [](const Group& group) { Link{group}; });
    _exit(0);
  };
  EXPECT_EXIT(connect_twice(), testing::ExitedWithCode(0),
              "^expertway: [^\n]*no RDMA device[^\n]*tcp over lo[^\n]*\n$");
}

TEST_F(Connect, OneRanksBadSettingIsRefusedOnAll) {
  struct Case {
    const char* variable;
    const char* value;
    ErrorCode code;
    const char* cause;
  };
  constexpr ErrorCode kInvalid = ErrorCode::kInvalidArgument;
  for (const Case& bad : {
           Case{"EXPERTWAY_LIBFABRIC", "/no/such/libfabric.so", ErrorCode::kSystem,
                "'/no/such/libfabric.so' could not"},
           Case{"EXPERTWAY_LIBFABRIC", "libm.so.6", ErrorCode::kSystem, "rank 1: 'libm.so.6' is not libfabric"},
           Case{"EXPERTWAY_PROVIDER", "pigeon", kInvalid, "pigeon"},
           Case{"EXPERTWAY_PROVIDER", "cxi", kInvalid, "rank 1: EXPERTWAY_PROVIDER is 'cxi'"},
           Case{"EXPERTWAY_PROXY_THREADS", "2", kInvalid, "EXPERTWAY_PROXY_THREADS: rank 0 has 1 and rank 1 has 2"},
           Case{"EXPERTWAY_TRAFFIC_CLASS", "96", kInvalid, "rank 1: EXPERTWAY_TRAFFIC_CLASS is 96"},
           Case{"EXPERTWAY_NICS", "nosuch0", kInvalid, "nosuch0"},
           Case{"EXPERTWAY_NIC_MAP", "0:lo", kInvalid, "no entry for rank 1"},
       }) {
    if (std::string_view(bad.value) == "cxi" && std::filesystem::exists("/dev/cxi0")) continue;
    run_ranks(Launch::kProcesses, 2, [&](const Group& group) {
      if (group.rank == 1) setenv(bad.variable, bad.value, 1);
      expect_error(bad.code, bad.cause, [&] { Link{group}; });
    });
  }
}

TEST_F(Connect, ABadConfigIsRefusedOnAllAndARetryWorks) {
  run_ranks(Launch::kThreads, 3, [](const Group& group) {
    const auto refused = [&](const char* cause, const net::ProxyConfig& of_rank_one) {
      expect_error(ErrorCode::kInvalidArgument, cause,
                   [&] { Link(group, group.rank == 1 ? of_rank_one : net::ProxyConfig()); });
    };
    refused("rank 0 has 4194304 and rank 1 has 4096", {.region_bytes = 4096});
    refused("rank 2 has rank 1 as a partner, but not the other way round", {.partners = {0}});
    refused("rank 3 cannot be a peer", {.partners = {0, 2, 3}});
    const Link link(group);
    link.post(0, {(group.rank + 1) % 3, 0});
    link.await_count((group.rank + 2) % 3, 0, 1);
  });
}

}  // namespace
}  // namespace expertway::test
