#include "cross/network.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "core/collective.hpp"
#include "core/environment.hpp"
#include "core/require.hpp"

namespace expertway {
namespace {

constexpr int64_t kPageBytes = 2 << 20;
constexpr int64_t kLeastDefaultBytes = 16 << 20;
constexpr int64_t kMostDefaultBytes = 512 << 20;
// A parcel leaves only when all channels have filled it, so a longer round would keep the wire idle for longer.
// A GPU spends some 25 microseconds on a round of any length, which is more than a mebibyte takes at 400 Gb/s.
constexpr int kCpuRoundBytes = 1 << 20;
constexpr int kGpuRoundBytes = 4 << 20;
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

/// To carry on, no rank may depend on a third or share memory with it, so each is treated as a node.
std::vector<int> protocol_nodes(const Members& members, const Config& config) {
  if (!config.carry_on) return members.nodes;
  std::vector<int> nodes(config.size);
  std::iota(nodes.begin(), nodes.end(), 0);
  return nodes;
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

Network::Network(const Members& members, const Config& config)
    : nodes_(protocol_nodes(members, config)),
      rank_(config.rank.value_or(0)),
      mode_(config.mode),
      on_cpu_(config.device == kCpu),
      timeout_seconds_(config.timeout_seconds),
      extent_(extent_of(nodes_, mode_)),
      desk_end_(round_up<int64_t>(config.window_bytes + sizeof(Desk) + kLineBytes, kPageBytes)) {
  if (config.carry_on) crossing_.patience_ns = std::max<int64_t>(std::llround(timeout_seconds_ * 1e9), 1);
  const int64_t least = least_network_bytes(manifests());
  const int64_t bytes =
      config.network_bytes != 0 ? config.network_bytes : std::max(least, default_bytes(config.window_bytes, extent_));
  require(bytes >= least && bytes <= kMostNetworkBytes, "network_bytes is {}; expected {} to {}", bytes, least,
          kMostNetworkBytes);
  static_assert(sizeof(Desk) <= kPageBytes);
  crossing_.lane_bytes = round_up(bytes, kPageBytes) / 2;
}

int Network::manifests() const { return 1 + extent_.guests + (crossing_.carries_on() ? extent_.sites : 0); }
int64_t Network::manifests_bytes() const { return static_cast<int64_t>(sizeof(Manifest)) * manifests(); }

void Network::reserve(Launch& launch) {
  if (crossing_.carries_on()) launch.reserve(crossing_.gone, static_cast<int>(nodes_.size()));
}

Network::Connection Network::connect(const Group& group, const Members& members, Backend& backend) const {
  // Regions that are made anew are out of reach of a masked rank that wakes up after its replacement has joined.
  constexpr int64_t kCountersBytes = sizeof(net::Board::counters);
  const bool apart = crossing_.carries_on();
  const Windows windows =
      apart ? backend.share(group, members.nodes, region_bytes() + kCountersBytes) : backend.windows();

  auto desk = std::make_unique<Desk>();
  Directory& directory = desk->directory;
  directory.topology = plan_topology(nodes_, mode_, rank_);
  std::ranges::fill(desk->masked, 1);
  std::byte* next_region = windows.base + (apart ? 0 : desk_end_);
  for (int process = 0; process < group.size; ++process) {
    const int rank = members.ranks[process];
    desk->masked[rank] = 0;
    directory.in_proxy[rank] = static_cast<uint8_t>(process);
    if (members.nodes[process] != members.nodes[group.rank]) continue;
    directory.regions[rank] = std::exchange(next_region, next_region + windows.stride);
  }

  std::shared_ptr<net::Gpu> gpu;
  together(group, [&] { gpu = backend.prepare_crossing(); });
  std::unique_ptr<net::Proxy> proxy = start_proxy(group, members, directory, std::move(gpu));
  directory.exposed = proxy ? proxy->exposed() : directory.regions[rank_];
  return {members.ranks, windows.mapping, std::move(proxy), std::move(desk)};
}

void Network::adopt(Connection connection, Backend& backend, std::byte* window) {
  crossing_.desk = reinterpret_cast<Desk*>(window + desk_end_) - 1;
  connection.desk->directory.port = {connection.proxy ? connection.proxy->board() : nullptr, &crossing_.desk->tickets};
  backend.write(crossing_.desk, connection.desk.get(), sizeof(Desk));
  crossing_.proxy = connection.proxy.get();
  const std::scoped_lock lock(swapping_);
  std::swap(connection_, connection);
}

std::string Network::breakage() const {
  const std::scoped_lock lock(swapping_);
  return proxy() != nullptr ? proxy()->breakage() : "";
}

std::unique_ptr<net::Proxy> Network::start_proxy(const Group& group, const Members& members, const Directory& directory,
                                                 std::shared_ptr<net::Gpu> gpu) const {
  if (std::ranges::max(members.nodes) == 0) return nullptr;
  net::ProxyConfig config{
      .region = directory.regions[rank_],
      .region_bytes = static_cast<size_t>(region_bytes()),
      .gpu = std::move(gpu),
      .partners = {},
      .remote = {},
      .timeout = std::chrono::round<std::chrono::nanoseconds>(std::chrono::duration<double>(timeout_seconds_)),
      .survives = crossing_.carries_on()};
  const std::span partners(&directory.topology.partners[0], directory.topology.partner_count);
  for (int process = 0; process < group.size; ++process) {
    if (members.nodes[process] == members.nodes[group.rank]) continue;
    config.remote.push_back(process);
    if (std::ranges::count(partners, members.ranks[process]) > 0) config.partners.push_back(process);
  }
#ifdef EXPERTWAY_WITH_NETWORK
  return net::connect(group, config);
#else
  raise(ErrorCode::kSystem,
        "the ranks are on {} nodes, but this build has no network transport; install libfabric's and hwloc's "
        "development packages and build again",
        std::ranges::max(members.nodes) + 1);
#endif
}

std::vector<NetworkTraffic> Network::traffic() const {
  std::vector<NetworkTraffic> by_rank(nodes_.size());
  const std::vector<NetworkTraffic> sent = proxy() != nullptr ? proxy()->traffic() : std::vector<NetworkTraffic>();
  for (size_t process = 0; process < sent.size(); ++process) by_rank[connection_.ranks[process]] = sent[process];
  return by_rank;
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
  demand.round_bytes =
      on_cpu_ ? std::min(demand.round_bytes, kCpuRoundBytes / demand.budget) : kGpuRoundBytes / demand.budget;
  // A round is no longer than a segment, and a CPU has few channels but no limit on scratch memory.
  if (on_cpu_) demand.segment_routes = kCpuSegmentRoutes;
  call.geometry = plan_geometry(call.window, demand);

  const int tokens = call.geometry.channels.value * call.geometry.chunk();
  crossing = crossing_;
  const int places = call.geometry.rounds(call.geometry.whole_tokens);
  int64_t outboxes = manifests_bytes();
  int64_t inboxes = outboxes + kOutboxShares * share_bytes;
  // A masked rank can go on writing for a call of any shape, so there each link keeps to a fixed part of the shares.
  const bool fixed = crossing.carries_on();
  const int64_t fixed_stride = kOutboxShares * share_bytes / sites / kLineBytes * kLineBytes;
  const int64_t after_fixed = inboxes + sites * fixed_stride;
  for (const Direction direction : {kOutward, kHomeward}) {
    const Cargo::Way& way = direction == kOutward ? cargo.outward : cargo.homeward;
    const int entries_bytes = round_up(4 * way.entry_words * tokens, kLineBytes);
    const int slots = way.slots * tokens;
    const auto bytes = round_up<int64_t>(entries_bytes + int64_t{slots} * way.slot_bytes, kLineBytes);
    crossing.parcels[direction] = {
        outboxes,       inboxes, fixed ? fixed_stride : places * bytes, bytes, way.entry_words, entries_bytes,
        way.slot_bytes, slots};
    outboxes += (fixed ? 1 : (direction == kOutward ? sites : guests)) * places * bytes;
    inboxes += (fixed ? 1 : (direction == kOutward ? guests : sites)) * places * bytes;
  }
  crossing.stand_ins = fixed ? after_fixed : inboxes;
  crossing.stand_in_slots = cargo.stand_in_slots;
}

int64_t least_network_bytes(int manifests) {
  return round_up(4 * static_cast<int64_t>(sizeof(Manifest)) * manifests, kPageBytes);
}

Mode choose_mode(const Config& config) {
  require(!config.carry_on || config.mode != Mode::kRelay,
          "mode is relay, but an exchange that carries on has no relays, since one would take its node along");
  if (config.carry_on) return Mode::kDirect;
  if (config.mode != Mode::kAuto) return config.mode;
  const auto variable = Variable::read("EXPERTWAY_MODE");
  const std::string word = variable ? variable->lowered() : "auto";
  if (word == "direct") return Mode::kDirect;
  if (variable && word != "relay" && word != "auto") variable->refuse("relay, direct or auto");
  return Mode::kRelay;
}

}  // namespace expertway
