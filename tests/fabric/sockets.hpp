// The wire: Unix sockets with abstract names, which leave nothing behind. No call blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "memory/system.hpp"

namespace mock_fabric {

using expertway::Descriptor;

Descriptor listen_as(uint64_t name);
/// None if nobody has that name.
Descriptor connect_to(uint64_t name);
/// None if nobody is waiting.
Descriptor accept_from(const Descriptor& listener);

/// False if the socket is full or broken.
bool send_packet(const Descriptor& socket, std::span<const std::byte> head, std::span<const std::byte> body = {});
/// None if there is no packet yet, and empty once the other end has gone.
std::optional<std::span<std::byte>> receive_packet(const Descriptor& socket, std::span<std::byte> buffer);

Descriptor make_event_set();
void watch(const Descriptor& events, int descriptor, void* tag);

}  // namespace mock_fabric
