// One thread of the proxy. It serves some of the rings, and talks to the thread of the same number on other ranks.
#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "net/doorbell.hpp"
#include "net/endpoint.hpp"
#include "net/hub.hpp"
#include "net/receiver.hpp"
#include "net/ring_reader.hpp"
#include "net/sender.hpp"

namespace expertway::net {

using Endpoints = std::vector<std::unique_ptr<Endpoint>>;

enum class Errand : uint8_t { kConnect, kDrain, kSayGoodbye };

class Worker {
 public:
  /// It serves every `count`th ring from `index` on, and is running on return.
  Worker(Hub& hub, const Provider& provider, Endpoints endpoints, const std::vector<Route>& routes, int index,
         int count);

  void wake();
  /// Takes a turn on the caller's thread, unless one is being taken. Until `wake`, or until callers have stayed away
  /// for a millisecond, the worker's own thread then leaves the work to them.
  void help();
  /// One at a time, and a `wake` or `help` must follow. The answer always comes; it is false if the errand was given
  /// up.
  std::future<bool> ask(Errand errand);

 private:
  struct Request {
    Errand errand;
    std::promise<bool> answer;
  };

  /// The request that is being served.
  struct Drain {
    Request request;
    Clock::time_point began;
    std::vector<uint64_t> tickets;  // Per ring: how far it must be read.
    uint64_t first = 0;             // It waits for what lies between these two marks of the sender's.
    std::optional<uint64_t> mark;   // Known once the rings have been read.
  };

  void run(const std::stop_token& stop);
  bool guarded_turn();
  bool turn();
  bool poll_endpoints();
  bool read_board();
  bool take_request();
  void begin_errand();
  void check_drain();
  void answer(bool done);
  std::chrono::nanoseconds prepare_rest();

  Hub& hub_;
  Endpoints endpoints_;
  std::vector<RingReader> rings_;
  bool notice_due_;

  std::vector<pollfd> descriptors_;  // The thread's own.

  std::mutex turn_mutex_;  // Guards the endpoints, the rings and these.
  bool broken_ = false;
  Sender sender_;
  Receiver receiver_;
  Events events_;
  std::unique_ptr<Drain> drain_;
  Clock::time_point now_;
  Clock::time_point last_busy_;

  Request request_{};  // The worker's while `asked_` is set.
  std::atomic<bool> asked_ = false;
  std::atomic<bool> helped_ = false;  // Only a hint.
  Doorbell doorbell_;
  std::jthread thread_;  // Last, so that it ends first.
};

}  // namespace expertway::net
