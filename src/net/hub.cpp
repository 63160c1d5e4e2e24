#include "net/hub.hpp"

#include <utility>

#include "core/require.hpp"
#include "memory/system.hpp"
#include "memory/windows.hpp"

namespace expertway::net {
namespace {

RankSet set_of(const Group& group, const std::vector<int>& ranks) {
  RankSet set;
  for (const int rank : ranks) {
    require(rank >= 0 && rank < group.size && rank != group.rank, "rank {} cannot be a peer of rank {} of {}", rank,
            group.rank, group.size);
    set.set(rank);
  }
  return set;
}

}  // namespace

Hub::Hub(const Group& group, ProxyConfig given)
    : rank(group.rank),
      ranks(group.size),
      config(std::move(given)),
      partners(set_of(group, config.partners)),
      peers(partners | set_of(group, config.remote)),
      token(random_name()) {
  require(config.region != nullptr && config.region_bytes > 0 && config.region_bytes <= kMostRegionBytes,
          "the network's region has {} bytes; it needs 1 to {}", config.region == nullptr ? 0 : config.region_bytes,
          kMostRegionBytes);
  require(config.timeout.count() > 0, "the network's timeout is {} ns; it must be positive", config.timeout.count());
  board_ = config.gpu ? std::static_pointer_cast<Board>(config.gpu->pin(sizeof(Board))) : std::make_shared<Board>();
}

void Hub::stage() {
  if (config.gpu) {
    mirror_ = config.gpu->pin(config.region_bytes);
    return;
  }
  const Windows own = map_host_windows({}, config.region_bytes);
  mirror_ = {own.mapping, own.base};
}

void Hub::hear(const Notice& notice) {
  const std::scoped_lock lock(mutex_);
  if (announced_) return;
  board_->incoming = notice;
  announce(kNotice);
}

void Hub::break_link(int peer, std::string cause) {
  if (surviving_.load(std::memory_order_relaxed) && is_partner(peer)) {
    fetch_add(&board_->counters[peer][kLostCounter], 1);
    return;
  }
  const std::scoped_lock lock(mutex_);
  if (breakage_.empty()) breakage_ = std::move(cause);
  if (announced_) return;
  board_->broken_peer = peer >= 0 && peer < ranks ? peer : rank;
  announce(kBrokenLink);
}

std::string Hub::breakage() const {
  const std::scoped_lock lock(mutex_);
  return breakage_;
}

void Hub::announce(Heard heard) {
  announced_ = true;
  // Publishes `incoming` or `broken_peer`. Partner: a waiting kernel's load of `heard`.
  store_release(&board_->heard, heard);
}

}  // namespace expertway::net
