#include "sockets.hpp"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>

namespace mock_fabric {
namespace {

using expertway::check_system;

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

Descriptor make_socket() {
  return Descriptor(check_system(socket(AF_UNIX, SOCK_SEQPACKET | kFlags, 0), "make a socket"));
}

int call_with_name(decltype(connect) call, const Descriptor& socket, uint64_t name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format_to(address.sun_path + 1, "mock-fabric-{:x}", name);
  return call(socket.number(), reinterpret_cast<const sockaddr*>(&address), sizeof(address));
}

}  // namespace

Descriptor listen_as(uint64_t name) {
  Descriptor listener = make_socket();
  check_system(call_with_name(bind, listener, name), "name a socket");
  check_system(listen(listener.number(), SOMAXCONN), "listen");
  return listener;
}

Descriptor connect_to(uint64_t name) {
  Descriptor socket = make_socket();
  const int bytes = 1 << 20;
  setsockopt(socket.number(), SOL_SOCKET, SO_SNDBUF, &bytes, sizeof(bytes));  // A smaller buffer is only slower.
  return call_with_name(connect, socket, name) == 0 ? std::move(socket) : Descriptor();
}

Descriptor accept_from(const Descriptor& listener) {
  return Descriptor(accept4(listener.number(), nullptr, nullptr, kFlags));
}

bool send_packet(const Descriptor& socket, std::span<const std::byte> head, std::span<const std::byte> body) {
  std::array parts{iovec{const_cast<std::byte*>(head.data()), head.size()},
                   iovec{const_cast<std::byte*>(body.data()), body.size()}};
  const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  return sendmsg(socket.number(), &message, MSG_NOSIGNAL) >= 0;
}

std::optional<std::span<std::byte>> receive_packet(const Descriptor& socket, std::span<std::byte> buffer) {
  // A reset is reported once, ahead of the packets that are still to be read. The end follows those.
  const ssize_t bytes = recv(socket.number(), buffer.data(), buffer.size(), 0);
  if (bytes < 0) return std::nullopt;
  return buffer.first(bytes);
}

Descriptor make_event_set() { return Descriptor(check_system(epoll_create1(EPOLL_CLOEXEC), "make an epoll set")); }

void watch(const Descriptor& events, int descriptor, void* tag) {
  epoll_event event{.events = EPOLLIN, .data = {.ptr = tag}};
  check_system(epoll_ctl(events.number(), EPOLL_CTL_ADD, descriptor, &event), "watch a descriptor");
}

}  // namespace mock_fabric
