#include "cross/network.hpp"

#include <algorithm>
#include <chrono>

#include "core/collective.hpp"
#include "core/environment.hpp"
#include "core/require.hpp"

namespace expertway {
namespace {

constexpr int64_t kPageBytes = 2 << 20;
constexpr int64_t kLeastDefaultBytes = 16 << 20;
constexpr int64_t kMostDefaultBytes = 512 << 20;
constexpr int64_t kMostNetworkBytes = int64_t{4000} << 20U;
static_assert(kMostNetworkBytes <= net::kMostRegionBytes);
// A parcel leaves only when all channels have filled it, so a longer round would keep the wire idle for longer.
constexpr int kMostRoundBytes = 1 << 20;
constexpr int kCpuSegmentRoutes = 1 << 16;

// A combine needs as many inboxes as outboxes, and stand-in slots for half as many rounds.
constexpr int kOutboxShares = 2;
constexpr int kInboxShares = 3;

/// A window holds a batch if each link has two and a half times its bytes. The default one holds nearly two decode
/// batches, of which one is enough here.
int64_t default_bytes(int64_t window_bytes, const Extent& extent) {
  const int64_t link_bytes = window_bytes * (window_bytes > kDefaultWindowBytes ? 5 : 3) / 2;
  const int64_t most = std::clamp(4 * window_bytes, kMostDefaultBytes, kMostNetworkBytes);
  return std::clamp(link_bytes * std::max(extent.sites, extent.guests), kLeastDefaultBytes, most);
}

}  // namespace

/// What a token can need in a call's parcels.
struct Network::Cargo {
  struct Way {
    int entry_words = 0;
    int slot_bytes = 0;
    int slots = 0;

    [[nodiscard]] int64_t bytes() const { return int64_t{slot_bytes} * slots + int64_t{4} * entry_words; }
  };

  Way outward;
  Way homeward;
  int stand_in_slots = 0;
};

Network::Network(const std::vector<int>& nodes, const Config& config)
    : nodes_(nodes),
      mode_(config.mode),
      on_cpu_(config.device == kCpu),
      timeout_seconds_(config.timeout_seconds),
      extent_(extent_of(nodes, mode_)) {
  const int64_t least = round_up(4 * manifests_bytes(), kPageBytes);
  const int64_t bytes =
      config.network_bytes != 0 ? config.network_bytes : std::max(least, default_bytes(config.window_bytes, extent_));
  require(bytes >= least && bytes <= kMostNetworkBytes, "network_bytes is {}; expected {} to {}", bytes, least,
          kMostNetworkBytes);
  static_assert(sizeof(Desk) <= kPageBytes);
  crossing_.region = round_up<int64_t>(config.window_bytes + sizeof(Desk) + kLineBytes, kPageBytes);
  crossing_.lane_bytes = round_up(bytes, kPageBytes) / 2;
}

int64_t Network::manifests_bytes() const { return static_cast<int64_t>(sizeof(Manifest)) * (1 + extent_.guests); }

void Network::connect(const Group& group, Backend& backend, std::byte* window) {
  const Topology topology = plan_topology(nodes_, mode_, group.rank);
  mapping_ = backend.windows().mapping;
  crossing_.desk = reinterpret_cast<Desk*>(window + crossing_.region) - 1;
  net::ProxyConfig config{
      .region = window + crossing_.region,
      .region_bytes = static_cast<size_t>(region_bytes()),
      .gpu = {},
      .partners = {&topology.partners[0], &topology.partners[topology.partner_count]},
      .remote = {},
      .timeout = std::chrono::round<std::chrono::nanoseconds>(std::chrono::duration<double>(timeout_seconds_))};
  for (int rank = 0; rank < group.size; ++rank) {
    if (topology.peers[rank].remote) config.remote.push_back(rank);
  }
  together(group, [&] {
    backend.write(&crossing_.desk->topology, &topology, sizeof(topology));
    config.gpu = backend.prepare_crossing();
  });
#ifdef EXPERTWAY_WITH_NETWORK
  proxy_ = net::connect(group, config);
#else
  raise(ErrorCode::kSystem,
        "the ranks are on {} nodes, but this build has no network transport; install libfabric's and hwloc's "
        "development packages and build again",
        std::ranges::max(nodes_) + 1);
#endif
  crossing_.proxy = proxy_.get();
  crossing_.port = {proxy_->board(), &crossing_.desk->tickets};
}

void Network::plan(Crossed<DispatchCall>& call, Demand demand) const {
  const int choices_bytes = call.replay ? 0 : round_up(demand.topk * static_cast<int>(sizeof(uint64_t)), 16);
  plan(call, call.crossing, demand, {.outward = {1, demand.padded_slot_bytes() + choices_bytes, 1}, .homeward = {}});
}

void Network::plan(Crossed<CombineCall>& call, Demand demand) const {
  const int topk = demand.topk;
  const Cargo cargo{.outward = {call.mails_weights() ? topk : 0, 0, 0},
                    .homeward = {1, demand.padded_slot_bytes(), call.at_home() ? topk : 1},
                    .stand_in_slots = call.at_home() ? topk : std::min(extent_.site_ranks, topk)};
  plan(call, call.crossing, demand, cargo);
  call.crossing.stand_in_per_rank = !call.at_home() && extent_.site_ranks <= topk;
  call.reserve(call.crossing.owners, call.geometry.segment() * demand.ranks * topk);
}

void Network::plan(Call& call, Crossing& crossing, Demand demand, const Cargo& cargo) const {
  const int64_t sites = extent_.sites;
  const int64_t guests = extent_.guests;
  const int64_t stand_in_bytes = guests * cargo.stand_in_slots * demand.padded_slot_bytes();
  const int64_t out_bytes = sites * cargo.outward.bytes() + guests * cargo.homeward.bytes();
  const int64_t in_bytes =
      guests * cargo.outward.bytes() + sites * cargo.homeward.bytes() + stand_in_bytes * kStandInRounds / kRingRounds;
  // Entries are padded to whole lines, and so are parcels.
  const int64_t padding = (sites + guests) * kWholeRounds * 2 * kLineBytes;
  const int64_t token_bytes =
      std::max(divide_up<int64_t>(out_bytes, kOutboxShares), divide_up<int64_t>(in_bytes, kInboxShares));
  const int64_t share_bytes =
      (crossing_.lane_bytes - manifests_bytes()) / (kOutboxShares + kInboxShares) / kLineBytes * kLineBytes;
  demand.network_tokens = (share_bytes - padding) / token_bytes;
  require(demand.network_tokens >= kRingRounds,
          "the network's buffers are too small for rows of {} bytes with topk {} on {} ranks; set network_bytes to {} "
          "or more",
          demand.slot_bytes, demand.topk, demand.ranks,
          round_up(2 * (manifests_bytes() +
                        (kOutboxShares + kInboxShares) * (kRingRounds * token_bytes + padding + kLineBytes)),
                   kPageBytes));
  demand.round_bytes = std::min(demand.round_bytes, kMostRoundBytes / demand.budget);
  // A round is no longer than a segment, and a CPU has few channels but no limit on scratch memory.
  if (on_cpu_) demand.segment_routes = kCpuSegmentRoutes;
  call.geometry = plan_geometry(call.window, demand);

  const int tokens = call.geometry.channels.value * call.geometry.chunk();
  crossing = crossing_;
  crossing.places = call.geometry.rounds(call.geometry.whole_tokens);
  int64_t outboxes = manifests_bytes();
  int64_t inboxes = outboxes + kOutboxShares * share_bytes;
  for (const Direction direction : {kOutward, kHomeward}) {
    const Cargo::Way& way = direction == kOutward ? cargo.outward : cargo.homeward;
    const int entries_bytes = round_up(4 * way.entry_words * tokens, kLineBytes);
    const int slots = way.slots * tokens;
    const auto bytes = round_up<int64_t>(entries_bytes + int64_t{slots} * way.slot_bytes, kLineBytes);
    crossing.parcels[direction] = {outboxes, inboxes, bytes, way.entry_words, entries_bytes, way.slot_bytes, slots};
    outboxes += (direction == kOutward ? sites : guests) * crossing.places * bytes;
    inboxes += (direction == kOutward ? guests : sites) * crossing.places * bytes;
  }
  crossing.stand_ins = inboxes;
  crossing.stand_in_slots = cargo.stand_in_slots;
}

Mode choose_mode(Mode configured) {
  if (configured != Mode::kAuto) return configured;
  const auto variable = Variable::read("EXPERTWAY_MODE");
  const std::string word = variable ? variable->lowered() : "auto";
  if (word == "direct") return Mode::kDirect;
  if (variable && word != "relay" && word != "auto") variable->refuse("relay, direct or auto");
  return Mode::kRelay;
}

}  // namespace expertway
