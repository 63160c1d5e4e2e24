// Carries out one thread's commands: it writes each piece, and follows it with a signal on the same path.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <string_view>
#include <vector>

#include "net/endpoint.hpp"
#include "net/hub.hpp"

namespace expertway::net {

/// From one of this thread's endpoints to one of a peer's.
struct Path {
  Endpoint* endpoint = nullptr;
  Target target;
};

struct Route {
  uint64_t token = 0;
  std::vector<Path> paths;  // None for a rank that is no peer.
};

class Sender {
 public:
  /// `routes` has an entry per rank.
  Sender(Hub& hub, const Provider& provider, const std::vector<Route>& routes);

  /// Nothing else here reads the clock.
  void set_time(Clock::time_point now) { now_ = now; }

  /// Whether more commands should be taken from the rings.
  [[nodiscard]] bool has_room() const { return transfers_.size() < kMostTransfers; }
  void add(const Write& write);
  void add_notices();
  void add_hellos();
  void add_goodbyes();

  /// Posts what can be posted, and gives up on peers that are stuck. Returns whether it posted anything.
  bool advance();
  void complete(const Completion& completion);
  void on_goodbye(int rank);

  /// Stands for all that has been added so far.
  [[nodiscard]] uint64_t mark() const { return next_id_; }
  /// Whether all that came between two marks has ended, or is only a message to a peer that seems to be gone.
  [[nodiscard]] bool settled(uint64_t first, uint64_t last) const;
  /// When a transfer that must arrive last ended.
  [[nodiscard]] Clock::time_point last_moved() const { return last_moved_; }

 private:
  /// Far more than the kernels' credits allow, so that what waits for a stuck peer leaves the rings free for the
  /// others.
  static constexpr size_t kMostTransfers = size_t{4} * kRings * kRingCommands;

  struct Lane {
    Path path;
    std::deque<uint64_t> ready;  // Transfers that have something to post.
    int in_flight = 0;
    bool active = false;
    Clock::time_point next_try;
  };

  struct Peer {
    uint64_t token = 0;
    std::vector<Lane> lanes;
    size_t next_lane = 0;
    int transfers = 0;
    int vital = 0;
    Clock::time_point waiting_since;
    bool closed = false;
  };

  /// A message, and the write that comes before it if it is a signal with bytes.
  struct Transfer {
    int rank;
    Lane* lane;
    Message message;
    uint64_t from = 0;
    bool vital = false;    // Its loss breaks the link.
    bool counted = false;  // In the traffic, which has one signal for all the pieces of a command.
    bool to_write = false;
    bool to_send = true;
    int in_flight = 0;
  };
  using Transfers = std::map<uint64_t, Transfer>;

  Transfer make_transfer(int rank, size_t lane, Kind kind);
  void start(const Transfer& transfer);
  void activate(Lane& lane);
  bool post_from(Lane& lane);
  int post(uint64_t id, Transfer& transfer);
  void end(Transfers::iterator transfer);
  void fail(Transfers::iterator transfer, std::string_view cause);
  void abandon(int rank);
  void check_deadlines();

  Hub& hub_;
  const Provider& provider_;
  std::vector<Peer> peers_;
  int shares_;           // Into which an endpoint's depth is divided.
  Transfers transfers_;  // By id, which is also their age.
  std::vector<Lane*> active_;
  uint64_t next_id_ = hub_.config.first_ticket;
  Clock::time_point now_;
  Clock::time_point last_moved_;
  Clock::time_point next_check_;
};

}  // namespace expertway::net
