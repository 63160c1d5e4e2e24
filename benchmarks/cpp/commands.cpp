// How fast commands get from a poster to the proxy, and from there to a second rank on this machine.
// The two ranks are threads. EXPERTWAY_PROVIDER and the other settings apply.
#include <arpa/inet.h>
#include <fmt/format.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <chrono>
#include <cstring>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "cpu/backoff.hpp"
#include "gpu_poster.hpp"
#include "memory/system.hpp"
#include "net/proxy.hpp"
#include "net/ring_reader.hpp"

namespace expertway::benchmark {
namespace {

using Clock = std::chrono::steady_clock;
using net::kRings;

constexpr auto kTimeout = std::chrono::seconds(20);
constexpr int kRepeats = 7;
constexpr int64_t kInFlight = 4;  // Writes, in each direction.
constexpr int64_t kLargestWrite = 1 << 20;

template <class Condition>
void await(Condition condition) {
  if (condition()) return;
  const Clock::time_point deadline = Clock::now() + kTimeout;
  for (uint32_t turns = 0; !condition(); ++turns) {
    if (cpu::back_off(turns) && Clock::now() > deadline) raise(ErrorCode::kTimeout, "a wait timed out");
  }
}

void post(const net::Port& port, int ring, const net::Write& write) {
  const uint64_t ticket = port.claim(ring);
  await([&] { return port.has_room(ring, ticket); });
  port.publish(ring, ticket, write);
}

/// Runs `body` for ranks 0 and 1 at once.
void on_both(const std::function<void(int)>& body) {
  std::future<void> second = std::async(std::launch::async, body, 1);
  body(0);
  second.get();
}

void report(std::string_view what, double amount, std::string_view unit, const std::function<void()>& run) {
  std::array<double, kRepeats> rates{};
  for (double& rate : rates) {
    const Clock::time_point start = Clock::now();
    run();
    rate = amount / std::chrono::duration<double>(Clock::now() - start).count();
  }
  std::ranges::sort(rates);
  fmt::print("{:<52} {:8.2f} {} ({:.2f} to {:.2f})\n", what, rates[kRepeats / 2], unit, rates.front(), rates.back());
}

/// The proxy's own readers take the commands, and nothing is sent.
void measure_rings(std::string_view what, net::Board& board, const std::function<void(uint64_t per_ring)>& post_all) {
  constexpr uint64_t kPerRing = 1 << 20;
  report(what, kRings * kPerRing / 1e6, "million/s", [&] {
    std::vector<net::RingReader> readers;
    for (net::Board::Ring& ring : board.rings) readers.emplace_back(ring, 0);
    on_both([&](int rank) {
      if (rank == 1) return post_all(kPerRing);
      for (uint64_t amounts = 0; amounts < kRings * kPerRing;) {
        await([&] {
          int taken = 0;
          for (auto& reader : readers) taken += reader.take([&](const net::Write& write) { amounts += write.amount; });
          return taken > 0;
        });
      }
    });
  });
}

void measure_rings() {
  const auto board = std::make_unique<net::Board>();
  for (const int run : {1, 64}) {
    measure_rings(fmt::format("rings: one CPU thread, {} to a ring at a time", run), *board, [&](uint64_t per_ring) {
      net::Tickets tickets{};
      for (uint64_t command = 0; command < kRings * per_ring; ++command) {
        post({board.get(), &tickets}, static_cast<int>(command / run % kRings), {.peer = 1, .counter = 0});
      }
    });
  }
#ifdef EXPERTWAY_WITH_CUDA
  const std::shared_ptr<net::Board> pinned = pin_board();
  if (!pinned) return fmt::print("rings: there is no GPU to post from\n");
  for (const int threads : {1, 32, 256}) {
    measure_rings(fmt::format("rings: {} GPU threads for each", threads), *pinned,
                  [&](uint64_t per_ring) { post_from_gpu(*pinned, per_ring, threads); });
  }
#endif
}

struct alignas(4096) Region {
  std::array<std::byte, 2 * kInFlight * kLargestWrite> bytes;
};

class Pair {
 public:
  Pair() {
    std::barrier meeting(2);
    std::array<const void*, 2> offers{};
    on_both([&](int rank) {
      const auto all_gather = [&](const void* mine, void* everyones, size_t bytes) {
        offers[rank] = mine;
        meeting.arrive_and_wait();
        for (size_t from = 0; from < 2; ++from)
          std::memcpy(static_cast<char*>(everyones) + from * bytes, offers[from], bytes);
        meeting.arrive_and_wait();
      };
      ranks_[rank].proxy = net::connect({rank, 2, all_gather}, {.region = ranks_[rank].region->bytes.data(),
                                                                .region_bytes = sizeof(Region),
                                                                .partners = {1 - rank},
                                                                .remote = {1 - rank},
                                                                .timeout = kTimeout});
    });
  }

  [[nodiscard]] std::string provider() const { return ranks_[0].proxy->transport().provider; }

  /// Each rank sends `count` commands, and stays at most `ahead` before those that it has received.
  void exchange(int64_t count, int64_t bytes, int64_t ahead) {
    on_both([&](int rank) {
      Rank& self = ranks_[rank];
      const net::Port port{self.proxy->board(), &self.tickets};
      const auto received = [&] { return static_cast<int64_t>(load_acquire(port.counter(1 - rank, 0))) - sent_; };
      for (int64_t command = 0; command < count; ++command) {
        await([&] { return command < received() + ahead; });
        const int64_t from = command % kInFlight * kLargestWrite;
        post(port, static_cast<int>(command % kRings), {1 - rank, 0, 1, from, from + kInFlight * kLargestWrite, bytes});
        self.proxy->wake();
      }
      await([&] { return received() == count; });
      if (!self.proxy->drain()) raise(ErrorCode::kSystem, "the drain failed: {}", self.proxy->breakage());
    });
    sent_ += count;
  }

 private:
  struct Rank {
    net::Tickets tickets{};
    std::unique_ptr<Region> region = std::make_unique<Region>();
    std::unique_ptr<net::Proxy> proxy;
  };

  std::array<Rank, 2> ranks_;
  int64_t sent_ = 0;
};

/// The same bytes over a plain loopback socket, with a thread for each end and direction.
void measure_socket(int64_t count, int64_t bytes) {
  const auto open_socket = [] { return Descriptor(check_system(socket(AF_INET, SOCK_STREAM, 0), "open a socket")); };
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* name = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  const Descriptor listener = open_socket();
  check_system(bind(listener.number(), name, length), "bind a socket");
  check_system(listen(listener.number(), 1), "listen");
  getsockname(listener.number(), name, &length);
  std::array<Descriptor, 2> ends{open_socket()};
  check_system(connect(ends[0].number(), name, length), "connect");
  ends[1] = Descriptor(check_system(accept(listener.number(), nullptr, nullptr), "accept"));

  std::vector<Region> regions(2);
  report("  a plain socket", 2e-9 * static_cast<double>(count * bytes), "GB/s", [&] {
    on_both([&](int rank) {
      on_both([&](int receives) {
        for (int64_t index = 0; index < count; ++index) {
          std::byte* data = &regions[rank].bytes[(receives * kInFlight + index % kInFlight) * kLargestWrite];
          const int end = ends[rank].number();
          check_system(receives != 0 ? recv(end, data, bytes, MSG_WAITALL) : send(end, data, bytes, 0), "move bytes");
        }
      });
    });
  });
}

void measure_links() {
  Pair pair;
  report("creation and destruction of a pair", 1, "/s", [] { Pair(); });
  const auto label = [&](std::string_view what) { return fmt::format("{}: {}", pair.provider(), what); };
  report(label("bare signals, both ways"), 2 * 50'000 / 1e6, "million/s", [&] { pair.exchange(50'000, 0, 1024); });
  report(label("swaps of 7 KiB, one at a time"), 2, "thousand/s", [&] { pair.exchange(2000, 7168, 1); });
  for (const int64_t bytes : {kLargestWrite / 16, kLargestWrite / 4, kLargestWrite}) {
    const int64_t count = 256 * kLargestWrite / bytes;
    report(label(fmt::format("writes of {} KiB, both ways", bytes >> 10)), 2e-9 * static_cast<double>(count * bytes),
           "GB/s", [&] { pair.exchange(count, bytes, kInFlight); });
    measure_socket(count, bytes);
  }
}

}  // namespace
}  // namespace expertway::benchmark

int main() {
  try {
    expertway::benchmark::measure_rings();
    expertway::benchmark::measure_links();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
