// A proxy with its region, driven as a kernel would drive it.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <thread>
#include <utility>

#include "net/proxy.hpp"

namespace expertway::test {

/// Throws if `condition` does not come true.
template <class Condition>
void await(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("a wait of the test timed out");
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

class Link {
 public:
  static constexpr int64_t kBytes = 4 << 20;

  /// Every other rank is remote, and a partner unless `config` lists some.
  explicit Link(const Group& group, net::ProxyConfig config = {}) {
    config.region = reinterpret_cast<std::byte*>(region_.get());
    if (config.region_bytes == 0) config.region_bytes = kBytes;
    if (config.timeout.count() == 0) config.timeout = std::chrono::seconds(30);
    for (int rank = 0; rank < group.size; ++rank) {
      if (rank != group.rank) config.remote.push_back(rank);
    }
    if (config.partners.empty()) config.partners = config.remote;
    for (auto& ring : tickets_.rings) ring = {config.first_ticket, config.first_ticket};
    proxy = net::connect(group, config);
    port = {proxy->board(), &tickets_};
  }

  void post(int ring, const net::Write& write) const { publish(ring, port.claim(ring), write); }

  void publish(int ring, uint64_t ticket, const net::Write& write) const {
    await([&] { return port.has_room(ring, ticket); });
    port.publish(ring, ticket, write);
    proxy->wake();
  }

  [[nodiscard]] uint64_t count(int sender, int counter) const { return load_acquire(port.counter(sender, counter)); }

  void await_count(int sender, int counter, uint64_t value) const {
    await([&] { return count(sender, counter) >= value; });
  }

  [[nodiscard]] uint64_t await_heard() const {
    await([&] { return load_acquire(&port.board->heard) != net::kNothing; });
    return load_acquire(&port.board->heard);
  }

  void fill(int64_t offset, int64_t bytes, uint64_t seed) const {
    for (uint64_t index = 0; uint64_t& word : words(offset, bytes)) word = word_of(seed, index++);
  }

  [[nodiscard]] bool holds(int64_t offset, int64_t bytes, uint64_t seed) const {
    for (uint64_t index = 0; const uint64_t word : words(offset, bytes)) {
      if (word != word_of(seed, index++)) return false;
    }
    return true;
  }

  [[nodiscard]] std::span<uint64_t> words(int64_t offset, int64_t bytes) const {
    return {reinterpret_cast<uint64_t*>(proxy->exposed()) + offset / 8, static_cast<size_t>(bytes / 8)};
  }

 private:
  static uint64_t word_of(uint64_t seed, uint64_t index) { return (seed + 1) << 24U | index; }

  std::shared_ptr<uint64_t> region_{
      static_cast<uint64_t*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
      [](void* region) { munmap(region, kBytes); }};
  net::Tickets tickets_{};

 public:
  std::unique_ptr<net::Proxy> proxy;  // After the region, so that it ends first.
  net::Port port{};
};

}  // namespace expertway::test
