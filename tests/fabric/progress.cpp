// How an endpoint moves bytes. A piece waits in the initiator's lane, is read from the caller's buffer into a socket,
// waits in the target's lane, and lands. An operation is complete when all of its pieces have been acknowledged.
#include <sys/epoll.h>

#include <array>
#include <cstring>

#include "endpoint.hpp"

namespace mock_fabric {

Endpoint::Link& Endpoint::add_link(Descriptor socket, bool outgoing) {
  links_.push_back({std::move(socket), Lane(outgoing ? Stage::kSource : Stage::kTarget, domain->random), outgoing});
  Link& link = links_.back();
  if (link.socket) watch(events_, link.socket.number(), &link);
  return link;
}

void Endpoint::cut(Link& link, const Header& header, std::span<const std::byte> bytes, bool copy) {
  constexpr size_t kWord = sizeof(uint64_t);  // Never cut, so that a marker stays whole.
  size_t done = 0;
  do {
    size_t length = bytes.size() - done;
    if (header.is_write != 0 && length > kWord && domain->random() % 2 == 0) {
      length = (domain->random() % (length / kWord) + 1) * kWord;
    }
    Piece piece{header, bytes.subspan(done, std::min(length, kLargestPiece))};
    piece.header.address += done;
    done += piece.source.size();
    if (copy) piece.copy.assign(piece.source.begin(), piece.source.end());
    link.lane.add(std::move(piece));
    ++operations_.at(header.operation).unacknowledged;
  } while (done < bytes.size());
}

void Endpoint::progress() {
  std::array<epoll_event, 64> ready{};
  const int count = epoll_wait(events_.number(), ready.data(), ready.size(), 0);
  for (int index = 0; index < count; ++index) {
    if (void* link = ready[index].data.ptr; link != nullptr) {
      read_packets(*static_cast<Link*>(link));
    } else if (Descriptor socket = accept_from(listener_)) {
      add_link(std::move(socket), false);
    }
  }

  for (Link& link : links_) {
    link.lane.release([&](Piece& piece) {
      if (link.outgoing) {
        return !link.socket || send_packet(link.socket, std::as_bytes(std::span(&piece.header, 1)), piece.bytes());
      }
      land(piece);
      if (piece.header.ack_after_landing != 0) link.acks.push_back({piece.header.operation, 0});
      return true;
    });
    while (!link.acks.empty()) {
      const auto acks = std::span(link.acks).last(std::min(link.acks.size(), kLargestPiece / sizeof(Ack)));
      if (link.socket && !send_packet(link.socket, std::as_bytes(acks))) break;
      link.acks.resize(link.acks.size() - acks.size());
    }
  }
  match_messages();
}

Time Endpoint::next_due() const {
  Time due = Time::max();
  for (const Link& link : links_) due = std::min(due, link.acks.empty() ? link.lane.next_due() : Clock::now());
  return due;
}

void Endpoint::read_packets(Link& link) {
  while (const auto packet = receive_packet(link.socket, packet_)) {
    if (packet->empty()) {
      // A forked child may keep the socket open, and with that in the set.
      epoll_ctl(events_.number(), EPOLL_CTL_DEL, link.socket.number(), nullptr);
      link.socket = {};
      fail_operations(link);
      return;
    }
    if (!link.outgoing) {
      arrive(link, *packet);
      continue;
    }
    for (size_t at = 0; at < packet->size(); at += sizeof(Ack)) {
      Ack ack{};
      std::memcpy(&ack, packet->data() + at, sizeof(ack));
      acknowledge(ack);
    }
  }
}

void Endpoint::arrive(Link& link, std::span<const std::byte> packet) {
  Piece piece{.copy = {packet.begin() + sizeof(Header), packet.end()}};
  Header& header = piece.header;
  std::memcpy(&header, packet.data(), sizeof(Header));

  if (link.refused && header.orders != 0) {
    link.acks.push_back({header.operation, FI_ECANCELED});
  } else if (domain->provider.target_needs_address && !addresses_->knows(header.initiator)) {
    report_broken_rule("a transfer came before its target had inserted the initiator's address");
    link.acks.push_back({header.operation, FI_EHOSTUNREACH});
  } else if (header.is_write != 0 && target_of(piece) == nullptr) {
    // Without regions the target is closing, which a peer cannot know.
    if (!domain->regions.empty()) {
      report_broken_rule(fmt::format("no region with the key {:#x} takes a write of {} bytes at {:#x}", header.key,
                                     piece.copy.size(), header.address));
    }
    link.acks.push_back({header.operation, FI_EACCES});
    link.refused = true;
  } else {
    if (header.ack_after_landing == 0) link.acks.push_back({header.operation, 0});
    link.lane.add(std::move(piece));
  }
}

Region* Endpoint::target_of(const Piece& piece) const {
  const auto entry = domain->regions.find(piece.header.key);
  if (entry == domain->regions.end() || !entry->second->allows(*this, FI_REMOTE_WRITE)) return nullptr;
  return entry->second->find(piece.header.address, piece.copy.size()) == nullptr ? nullptr : entry->second;
}

void Endpoint::land(Piece& piece) {
  if (piece.header.is_write == 0) {
    messages_.push_back(std::move(piece.copy));
  } else if (Region* region = target_of(piece)) {  // It may have been closed since the piece arrived.
    region->write(region->find(piece.header.address, piece.copy.size()), piece.copy);
  }
}

void Endpoint::acknowledge(const Ack& ack) {
  Operation& operation = operations_.at(ack.operation);
  if (ack.error != 0) operation.completion.err = static_cast<int>(ack.error);
  if (--operation.unacknowledged == 0) complete(transmit_, operations_.extract(ack.operation).mapped());
}

void Endpoint::fail_operations(const Link& link) {
  std::erase_if(operations_, [&](const auto& entry) {
    Operation operation = entry.second;
    if (operation.link != &link) return false;
    operation.completion.err = FI_ECANCELED;
    complete(transmit_, operation);
    return true;
  });
}

void Endpoint::match_messages() {
  for (; !messages_.empty() && !receives_.empty(); messages_.pop_front(), receives_.pop_front()) {
    const std::vector<std::byte>& message = messages_.front();
    fi_cq_err_entry& completion = receives_.front().completion;
    if (message.size() > completion.len) completion.err = FI_ETRUNC;
    completion.len = std::min(completion.len, message.size());
    std::copy_n(message.begin(), completion.len, static_cast<std::byte*>(completion.buf));
    completion.buf = nullptr;  // Promised only with FI_MULTI_RECV.
    complete(receive_, receives_.front());
  }
}

}  // namespace mock_fabric
