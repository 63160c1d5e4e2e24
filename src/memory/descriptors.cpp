// Rank 0 collects the descriptors and hands them out. Its socket is abstract, so it leaves no file behind.
#include "memory/descriptors.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <span>

#include "core/collective.hpp"

namespace expertway {
namespace {

using Clock = std::chrono::steady_clock;

// Ranks have just met when they begin to wait, so only a dead or stopped one takes this long.
constexpr std::chrono::seconds kPatience{30};

void wait_readable(const Descriptor& socket, Clock::time_point deadline, std::string_view what) {
  pollfd request{.fd = socket.number(), .events = POLLIN, .revents = 0};
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (left <= 0) raise(ErrorCode::kTimeout, "waited {} s for {} while sharing windows", kPatience.count(), what);
    const int ready = poll(&request, 1, static_cast<int>(left));
    if (ready > 0) return;
    if (errno != EINTR) check_system(ready, "wait on a local socket");
  }
}

/// `attach` is `bind` or `connect`.
Descriptor open_socket(uint64_t name, decltype(&connect) attach, std::string_view action) {
  Descriptor opened(check_system(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), action));
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const char* end = fmt::format_to(&address.sun_path[1], "expertway-{:016x}", name);
  const auto length = static_cast<socklen_t>(end - reinterpret_cast<const char*>(&address));
  check_system(attach(opened.number(), reinterpret_cast<const sockaddr*>(&address), length), action);
  return opened;
}

uid_t peer_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  check_system(getsockopt(socket.number(), SOL_SOCKET, SO_PEERCRED, &peer, &length), "identify a socket's peer");
  return peer.uid;
}

/// The buffers of one message: the sender's rank, and room for a descriptor per rank.
struct Envelope {
  Envelope() = default;
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  int rank = -1;
  iovec body{&rank, sizeof(rank)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxRanks * sizeof(int))> control{};
  msghdr header{nullptr, 0, &body, 1, control.data(), control.size(), 0};
};

void send_message(const Descriptor& socket, int rank, std::span<const Descriptor> descriptors) {
  std::vector<int> numbers;
  for (const Descriptor& descriptor : descriptors) {
    if (descriptor) numbers.push_back(descriptor.number());
  }
  const size_t bytes = numbers.size() * sizeof(int);
  Envelope envelope;
  envelope.rank = rank;
  envelope.header.msg_controllen = numbers.empty() ? 0 : CMSG_SPACE(bytes);
  if (cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    rights->cmsg_len = CMSG_LEN(bytes);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), numbers.data(), bytes);
  }
  check_system(sendmsg(socket.number(), &envelope.header, MSG_NOSIGNAL), "send file descriptors");
}

struct Message {
  int rank = -1;  // Stays so if the peer hung up.
  std::vector<Descriptor> descriptors;
};

Message receive_message(const Descriptor& socket, Clock::time_point deadline, std::string_view what) {
  wait_readable(socket, deadline, what);
  Envelope envelope;
  if (check_system(recvmsg(socket.number(), &envelope.header, MSG_CMSG_CLOEXEC), "receive file descriptors") == 0) {
    return {};
  }
  Message message{.rank = envelope.rank, .descriptors = {}};
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    std::vector<int> numbers((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(numbers.data(), CMSG_DATA(rights), numbers.size() * sizeof(int));
    for (const int number : numbers) message.descriptors.emplace_back(number);
  }
  if ((envelope.header.msg_flags & MSG_CTRUNC) != 0) {
    raise(ErrorCode::kSystem, "could not receive file descriptors: too many files are open (see ulimit -n)");
  }
  return message;
}

std::vector<Descriptor> collect_and_hand_out(const Descriptor& listener, int ranks, Descriptor mine) {
  const auto deadline = Clock::now() + kPatience;
  std::vector<Descriptor> peers(ranks);
  std::vector<Descriptor> offered(ranks);
  offered[0] = std::move(mine);
  for (int missing = ranks - 1; missing > 0;) {
    wait_readable(listener, deadline, "the other ranks");
    Descriptor peer(
        check_system(accept4(listener.number(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK), "accept a rank"));
    if (peer_user(peer) != geteuid()) continue;  // Anyone on the host can connect to an abstract socket.
    Message offer = receive_message(peer, deadline, "the other ranks");
    if (offer.rank < 1 || offer.rank >= ranks || peers[offer.rank]) continue;
    if (!offer.descriptors.empty()) offered[offer.rank] = std::move(offer.descriptors[0]);
    peers[offer.rank] = std::move(peer);
    --missing;
  }
  std::erase_if(offered, [](const Descriptor& descriptor) { return !descriptor; });
  for (int rank = 1; rank < ranks; ++rank) {
    send_message(peers[rank], 0, offered);
    // One rank at a time, since Linux limits the descriptors that a user has in flight.
    wait_readable(peers[rank], deadline, fmt::format("rank {}", rank));
  }
  return offered;
}

std::vector<Descriptor> take_delivery(const Descriptor& socket, int rank) {
  Message delivery = receive_message(socket, Clock::now() + kPatience, "rank 0");
  if (delivery.rank != 0) raise(ErrorCode::kSystem, "rank 0 hung up while sharing windows");
  send_message(socket, rank, {});
  return std::move(delivery.descriptors);
}

}  // namespace

std::vector<Descriptor> gather_descriptors(const Group& group, Descriptor mine) {
  require(group.size <= kMaxRanks, "the group has {} ranks; the limit is {}", group.size, kMaxRanks);
  Descriptor socket;
  uint64_t name = 0;
  together(group, [&] {
    if (group.rank != 0) return;
    name = random_name();
    socket = open_socket(name, &bind, "open a local socket");
    check_system(listen(socket.number(), SOMAXCONN), "listen on a local socket");
  });
  name = gather(group, name)[0];

  // Offers queue up without rank 0's help, so that nobody waits for a rank that could not connect.
  together(group, [&] {
    if (group.rank == 0) return;
    socket = open_socket(name, &connect, "connect to rank 0's local socket");
    if (const uid_t user = peer_user(socket); user != geteuid()) {
      raise(ErrorCode::kSystem, "user {} cannot share windows with rank 0's user {}", geteuid(), user);
    }
    send_message(socket, group.rank, {&mine, 1});
  });

  std::vector<Descriptor> everyones;
  together(group, [&] {
    const Descriptor link = std::move(socket);  // Closed on failure, which ends the other side's wait.
    everyones =
        group.rank == 0 ? collect_and_hand_out(link, group.size, std::move(mine)) : take_delivery(link, group.rank);
  });
  return everyones;
}

}  // namespace expertway
