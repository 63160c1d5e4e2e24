#include "net/sender.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace expertway::net {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kSmallestPiece = 64 << 10;
/// A peer that ended without a goodbye gives no error, only silence. After this long nobody waits for its messages.
constexpr auto kPatience = 250ms;
/// Connecting may take longer than a short timeout for calls.
constexpr auto kLeastTimeToConnect = 5s;

// A request's id is its transfer's, with one more bit.
uint64_t request_of(uint64_t transfer, bool write) { return transfer << 1U | static_cast<uint64_t>(write); }

}  // namespace

Sender::Sender(Hub& hub, const Provider& provider, const std::vector<Route>& routes)
    : hub_(hub),
      provider_(provider),
      peers_(routes.size()),
      // Stuck peers hold on to their shares, and it takes this many to fill an endpoint.
      shares_(std::clamp(static_cast<int>(hub.peers.count()), 1, 8)) {
  for (size_t rank = 0; rank < routes.size(); ++rank) {
    peers_[rank].token = routes[rank].token;
    for (const Path& path : routes[rank].paths) peers_[rank].lanes.emplace_back().path = path;
  }
}

Sender::Transfer Sender::make_transfer(int rank, size_t lane, Kind kind) {
  Peer& peer = peers_[rank];
  return {.rank = rank,
          .lane = &peer.lanes[lane % peer.lanes.size()],
          .message = {peer.token, kind, static_cast<uint32_t>(hub_.rank), {}}};
}

void Sender::add(const Write& write) {
  if (!hub_.is_partner(write.peer) || !hub_.holds(write.from, write.bytes) || !hub_.holds(write.to, write.bytes)) {
    hub_.break_link(write.peer, fmt::format("a bad command was posted: {} bytes from {} to {} of rank {}, where {}",
                                            write.bytes, write.from, write.to, write.peer,
                                            hub_.is_partner(write.peer)
                                                ? fmt::format("the region has {} bytes", hub_.config.region_bytes)
                                                : "that rank is no partner"));
    return;
  }
  Peer& peer = peers_[write.peer];
  const uint64_t units = write.bytes / kWriteUnit;
  uint64_t pieces = std::clamp<uint64_t>(write.bytes / kSmallestPiece, 1, peer.lanes.size());
  for (const Lane& lane : peer.lanes) {
    const uint64_t largest = lane.path.endpoint->largest_write() / kWriteUnit;
    pieces = std::max(pieces, (units + largest - 1) / largest);
  }

  const uint64_t command = next_id_;
  for (uint64_t piece = 0; piece < pieces; ++piece) {
    const uint64_t first = units * piece / pieces * kWriteUnit;
    const uint64_t bytes = units * (piece + 1) / pieces * kWriteUnit - first;
    // Bare signals take no turn, or they could leave all the writes to one NIC.
    Transfer transfer = make_transfer(write.peer, bytes > 0 ? peer.next_lane++ : peer.next_lane, Kind::kSignal);
    transfer.message.signal = {.command = command,
                               .to = write.to + first,
                               .bytes = bytes,
                               .pieces = static_cast<uint32_t>(pieces),
                               .counter = static_cast<uint16_t>(write.counter),
                               .amount = static_cast<uint16_t>(write.amount)};
    transfer.from = write.from + first;
    transfer.vital = transfer.to_write = bytes > 0;
    transfer.counted = piece == 0;
    start(transfer);
  }
}

void Sender::add_notices() {
  for (const int rank : hub_.config.remote) {
    Transfer transfer = make_transfer(rank, 0, Kind::kNotice);
    transfer.message.notice = hub_.board().outgoing;
    start(transfer);
  }
}

void Sender::add_hellos() {
  for (const int rank : hub_.config.partners) {
    if (rank < hub_.rank) continue;  // One connection serves both directions, and two at once would collide.
    for (size_t lane = 0; lane < peers_[rank].lanes.size(); ++lane) {
      Transfer transfer = make_transfer(rank, lane, Kind::kHello);
      transfer.vital = true;
      start(transfer);
    }
  }
}

void Sender::add_goodbyes() {
  for (const int rank : hub_.config.partners) start(make_transfer(rank, 0, Kind::kGoodbye));
}

void Sender::start(const Transfer& transfer) {
  Peer& peer = peers_[transfer.rank];
  if (peer.transfers++ == 0) peer.waiting_since = now_;
  if (transfer.vital && peer.vital++ == 0) peer.waiting_since = now_;
  const uint64_t id = next_id_++;
  transfers_.emplace_hint(transfers_.end(), id, transfer);
  transfer.lane->ready.push_back(id);
  activate(*transfer.lane);
}

void Sender::activate(Lane& lane) {
  if (!std::exchange(lane.active, true)) active_.push_back(&lane);
}

bool Sender::advance() {
  bool posted = false;
  for (Lane* lane : active_) posted |= post_from(*lane);
  for (Lane* lane : active_) lane->active = !lane->ready.empty();
  std::erase_if(active_, [](const Lane* lane) { return !lane->active; });
  if (now_ >= next_check_) check_deadlines();
  return posted;
}

bool Sender::post_from(Lane& lane) {
  const Endpoint& endpoint = *lane.path.endpoint;
  const int share = std::max(1, endpoint.depth() / shares_);
  bool posted = false;
  while (!lane.ready.empty()) {
    const auto found = transfers_.find(lane.ready.front());
    if (found == transfers_.end()) {
      lane.ready.pop_front();
      continue;
    }
    Transfer& transfer = found->second;
    const Peer& peer = peers_[transfer.rank];
    if (peer.closed) {
      lane.ready.pop_front();
      transfer.to_send = false;
      if (transfer.to_write) {
        fail(found, "it has closed its exchange");
      } else if (transfer.in_flight == 0) {
        end(found);
      }
      continue;
    }
    if (now_ < lane.next_try || lane.in_flight >= share || !endpoint.has_room()) break;
    const int error = post(found->first, transfer);
    if (error == FI_EAGAIN) {
      // With nothing in flight this means "not connected", and each try to reach a peer that is gone connects anew.
      if (lane.in_flight == 0)
        lane.next_try = now_ + std::min<Clock::duration>((now_ - peer.waiting_since) / 4, kPatience);
      break;
    }
    if (error != 0) {
      fail(found, provider_.library->strerror(error));
      continue;
    }
    posted = true;
    // Where the signal could overtake its write, the write's completion makes it ready again.
    if (!transfer.to_send || !provider_.ordered) lane.ready.pop_front();
  }
  return posted;
}

int Sender::post(uint64_t id, Transfer& transfer) {
  const auto& [endpoint, target] = transfer.lane->path;
  const Signal& signal = transfer.message.signal;
  const uint64_t request = request_of(id, transfer.to_write);
  const int error = transfer.to_write ? endpoint->write(target, transfer.from, signal.to, signal.bytes, request)
                                      : endpoint->send(target, transfer.message, request);
  if (error != 0) return error;

  Hub::Traffic& traffic = hub_.traffic[transfer.rank];
  if (transfer.to_write) {
    traffic.bytes.fetch_add(signal.bytes, std::memory_order_relaxed);
    traffic.writes.fetch_add(1, std::memory_order_relaxed);
    transfer.to_write = false;
  } else {
    if (transfer.counted) traffic.signals.fetch_add(1, std::memory_order_relaxed);
    transfer.to_send = false;
  }
  ++transfer.in_flight;
  ++transfer.lane->in_flight;
  return 0;
}

void Sender::complete(const Completion& completion) {
  const auto found = transfers_.find(completion.request >> 1U);
  if (found == transfers_.end()) return;  // Its peer has closed or been abandoned.
  Transfer& transfer = found->second;
  const bool write = completion.request == request_of(found->first, true);
  --transfer.in_flight;
  --transfer.lane->in_flight;
  if (completion.error != 0 && (write || !peers_[transfer.rank].closed)) {
    fail(found, provider_.library->strerror(completion.error));
  } else if (!transfer.to_send) {
    if (transfer.in_flight == 0) end(found);
  } else if (!provider_.ordered) {
    transfer.lane->ready.push_front(found->first);
    activate(*transfer.lane);
  }
}

void Sender::end(Transfers::iterator transfer) {
  Peer& peer = peers_[transfer->second.rank];
  --peer.transfers;
  if (transfer->second.vital) {
    --peer.vital;
    last_moved_ = now_;
  }
  // A socket goes on taking signals while a write is stuck, so they prove nothing then.
  if (transfer->second.vital || peer.vital == 0) peer.waiting_since = now_;
  transfers_.erase(transfer);
}

void Sender::fail(Transfers::iterator transfer, std::string_view cause) {
  const int rank = transfer->second.rank;
  if (!transfer->second.vital) {
    end(transfer);
    return;
  }
  const bool hello = transfer->second.message.kind == Kind::kHello;
  hub_.break_link(rank, fmt::format("{} rank {} over {} failed: {}", hello ? "connecting to" : "a write to", rank,
                                    provider_.name, cause));
  abandon(rank);
}

void Sender::abandon(int rank) {
  std::erase_if(transfers_, [&](const auto& entry) { return entry.second.rank == rank; });
  Peer& peer = peers_[rank];
  peer.transfers = peer.vital = 0;
  peer.closed = true;
}

void Sender::on_goodbye(int rank) {
  peers_[rank].closed = true;
  if (peers_[rank].vital == 0) abandon(rank);
}

void Sender::check_deadlines() {
  next_check_ = now_ + 10ms;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const Peer& peer = peers_[rank];
    const std::chrono::duration<double> waited = now_ - peer.waiting_since;
    if (peer.transfers == 0 || waited < hub_.config.timeout) continue;
    const auto stuck = std::ranges::find_if(
        transfers_, [&](const auto& entry) { return entry.second.rank == rank && entry.second.vital; });
    // A message that is not vital may be the first to its peer, and is dropped without an error.
    if (stuck == transfers_.end()) {
      if (waited >= kLeastTimeToConnect) abandon(rank);
    } else if (stuck->second.message.kind != Kind::kHello || waited >= kLeastTimeToConnect) {
      fail(stuck, fmt::format("no answer within {:.3g} s", waited.count()));
    }
  }
}

bool Sender::settled(uint64_t first, uint64_t last) const {
  return std::all_of(transfers_.lower_bound(first), transfers_.lower_bound(last), [&](const auto& entry) {
    const Peer& peer = peers_[entry.second.rank];
    return !entry.second.vital && (peer.closed || now_ - peer.waiting_since >= kPatience);
  });
}

}  // namespace expertway::net
