#include "net/nic_choice.hpp"

#include <fmt/ranges.h>
#include <net/if.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <string_view>

#include "core/require.hpp"

namespace expertway::net {
namespace {

struct Candidate {
  int index;         // Among the offered ones.
  std::string name;  // As the kernel and its users know it.
  std::optional<PciAddress> pci;
  PciDevice place;  // At the top of the machine unless the topology shows it.
};
using Candidates = std::vector<Candidate>;

/// efa adds the kind of endpoint to a device's name.
std::string device_name(const std::string& domain) {
  constexpr std::string_view kSuffix = "-rdm";
  return domain.ends_with(kSuffix) ? domain.substr(0, domain.size() - kSuffix.size()) : domain;
}

/// In the order of their names, with eth2 before eth10, since providers list them differently on each machine.
Candidates candidates_of(const std::vector<Nic>& offered) {
  Candidates all;
  for (int index = 0; const Nic& nic : offered) {
    const std::string name = device_name(nic.name);
    if (std::ranges::count(all, name, &Candidate::name) == 0) all.push_back({index, name, nic.pci, {}});
    ++index;
  }
  std::ranges::sort(all, [](const auto& a, const auto& b) { return strverscmp(a.name.c_str(), b.name.c_str()) < 0; });
  return all;
}

std::vector<int> indices_of(const Candidates& candidates) {
  std::vector<int> indices;
  for (const Candidate& candidate : candidates) indices.push_back(candidate.index);
  return indices;
}

/// In the order of `names`.
Candidates find_named(const Candidates& all, const std::vector<std::string>& names, std::string_view variable) {
  Candidates found;
  for (const std::string& name : names) {
    const std::string device = device_name(name);
    const auto in_any_case = [&](const Candidate& nic) { return strcasecmp(nic.name.c_str(), device.c_str()) == 0; };
    // The exact name goes first, because enP1s0 and enp1s0 can be two interfaces.
    auto match = std::ranges::find(all, device, &Candidate::name);
    if (match == all.end()) match = std::ranges::find_if(all, in_any_case);
    if (match == all.end()) {
      std::vector<std::string> known;
      for (const Candidate& nic : all) known.push_back(nic.name);
      raise(ErrorCode::kInvalidArgument, "{} names the NIC '{}', but the provider offers only {}", variable, name,
            fmt::join(known, ", "));
    }
    if (std::ranges::count(found, match->index, &Candidate::index) == 0) found.push_back(*match);
  }
  return found;
}

/// Keeps those with the highest score.
template <class Score>
void keep_best(Candidates& candidates, Score score) {
  const auto best = score(std::ranges::max(candidates, {}, score));
  std::erase_if(candidates, [&](const Candidate& nic) { return score(nic) < best; });
}

/// Loopback and the interfaces of containers and tunnels seldom lead to the other machines.
int reach(const Candidate& nic) {
  constexpr std::array kLocal = {"docker", "veth", "br-", "virbr",  "lxc", "lxd", "podman",    "cni", "flannel",
                                 "cali",   "kube", "tun", "cilium", "tap", "wg",  "tailscale", "usb", "nodelocal"};
  if (nic.name == "lo") return 0;
  return std::ranges::any_of(kLocal, [&](const char* start) { return nic.name.starts_with(start); }) ? 1 : 2;
}

void locate(Candidate& nic, const Topology& topology) {
  const auto device = std::ranges::find_if(topology, [&](const PciDevice& other) {
    return nic.pci ? other.address == *nic.pci : std::ranges::count(other.names, nic.name) != 0;
  });
  if (device == topology.end()) return;
  nic.pci = device->address;
  nic.place = *device;
}

/// A NIC with at most half the best one's link is no better than sharing that one, and is mostly there for management.
void drop_slow(Candidates& candidates) {
  const auto speed = [](const Candidate& nic) { return nic.place.link_speed; };
  const float fastest = speed(std::ranges::max(candidates, {}, speed));
  std::erase_if(candidates, [&](const Candidate& nic) { return speed(nic) > 0 && speed(nic) < 0.51F * fastest; });
}

/// Gives each of `takers` as many NICs as the others, since an exchange goes at its slowest rank's pace. `loads` counts
/// the takers of each offered NIC.
std::vector<Candidates> share_out(const Candidates& nics, size_t takers, std::map<int, int>& loads) {
  const auto load = [&](const Candidate& nic) { return loads[nic.index]; };
  const size_t each = std::max<size_t>(1, std::ranges::count(nics, 0, load) / takers);
  std::vector<Candidates> shares(takers);
  for (size_t turn = 0; turn < takers * each; ++turn) {
    const Candidate& idlest = *std::ranges::min_element(nics, {}, load);
    shares[turn / each].push_back(idlest);
    ++loads[idlest.index];
  }
  return shares;
}

/// The physical GPUs, in PCI order.
Topology gpus_of(Topology topology) {
  std::erase_if(topology, [](const PciDevice& device) { return !device.is_gpu; });
  return topology;
}

std::optional<int> number_of(const PciAddress& gpu, const Topology& gpus) {
  const auto found = std::ranges::find(gpus, gpu, &PciDevice::address);
  if (found == gpus.end()) return std::nullopt;
  return static_cast<int>(found - gpus.begin());
}

size_t shared_steps(const std::vector<uint64_t>& a, const std::vector<uint64_t>& b) {
  return static_cast<size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
}

/// The NICs of every GPU. All ranks of a machine work out the same answer.
std::vector<Candidates> share_by_distance(const Candidates& all, const Topology& gpus) {
  // By the place where a GPU first meets a NIC. In this order a place comes before those above it, so the GPUs that
  // are nearer to a NIC choose first.
  std::map<std::vector<uint64_t>, std::vector<size_t>, std::greater<>> rivals;
  for (size_t gpu = 0; gpu < gpus.size(); ++gpu) {
    size_t steps = 0;
    for (const Candidate& nic : all) steps = std::max(steps, shared_steps(gpus[gpu].path, nic.place.path));
    std::vector<uint64_t> place = gpus[gpu].path;
    place.resize(steps);
    rivals[place].push_back(gpu);
  }

  std::vector<Candidates> result(gpus.size());
  std::map<int, int> loads;
  for (const auto& entry : rivals) {
    const std::vector<size_t>& takers = entry.second;
    Candidates near = all;
    keep_best(near, [&](const Candidate& nic) { return shared_steps(entry.first, nic.place.path); });
    drop_slow(near);
    // The ports of one card stay together.
    std::ranges::stable_sort(near, {}, &Candidate::pci);
    const std::vector<Candidates> shares = share_out(near, takers.size(), loads);
    for (size_t taker = 0; taker < takers.size(); ++taker) result[takers[taker]] = shares[taker];
  }
  return result;
}

NicChoice follow_map(const Candidates& all, const NicUser& user, const NicMap& map, const TopologyReader& read) {
  const std::optional<int> gpu = user.gpu ? number_of(*user.gpu, gpus_of(read(false))) : std::nullopt;
  std::string who = fmt::format("rank {} of this machine", user.host_rank);
  if (user.gpu) who = gpu ? fmt::format("physical GPU {}", *gpu) : who + ", whose GPU the PCI topology hides";

  const auto entry = map.nics.find(gpu.value_or(user.host_rank));
  if (entry == map.nics.end()) {
    std::vector<int> listed;
    listed.reserve(map.nics.size());
    for (const auto& [number, names] : map.nics) listed.push_back(number);
    raise(ErrorCode::kInvalidArgument, "{} has no entry for {}; it lists only {}", map.variable, who,
          fmt::join(listed, ", "));
  }
  return {indices_of(find_named(all, entry->second, map.variable)),
          fmt::format("Set by {} for {}.", map.variable, who)};
}

}  // namespace

NicChoice choose_nics(const std::vector<Nic>& offered, const NicUser& user, const Settings& settings,
                      const TopologyReader& read) {
  require(!offered.empty(), "the provider offers no NIC");
  require(user.host_rank >= 0 && user.host_rank < user.host_ranks, "rank {} is not among this machine's {}",
          user.host_rank, user.host_ranks);
  Candidates nics = candidates_of(offered);
  if (settings.nic_map) return follow_map(nics, user, *settings.nic_map, read);

  const bool listed = !settings.nics.empty();
  if (listed) nics = find_named(nics, settings.nics, "EXPERTWAY_NICS");
  if (nics.size() == 1) return {indices_of(nics), listed ? "Set by EXPERTWAY_NICS." : "The only one on offer."};
  keep_best(nics, reach);
  if (nics.size() == 1) return {indices_of(nics), "The others are loopback or virtual interfaces."};

  // RDMA devices are taken to share a fabric. Interfaces often lead to different networks, unless the user lists them.
  const bool one_network = listed || (settings.provider != "tcp" && if_nametoindex(nics[0].name.c_str()) == 0);
  const auto on_pci = [](const Candidate& nic) { return nic.pci.has_value(); };
  const bool unplaced = !std::ranges::all_of(nics, on_pci);
  const Topology topology = user.gpu || unplaced || !one_network ? read(unplaced) : Topology();
  for (Candidate& nic : nics) locate(nic, topology);
  keep_best(nics, on_pci);

  const Topology gpus = gpus_of(topology);
  if (const std::optional<int> gpu = user.gpu ? number_of(*user.gpu, gpus) : std::nullopt) {
    const Candidates share = share_by_distance(nics, gpus)[*gpu];
    if (shared_steps(gpus[*gpu].path, share[0].place.path) > gpus[*gpu].cpu_steps) {
      return {indices_of(share), fmt::format("On a PCIe switch with physical GPU {}.", *gpu)};
    }
    if (one_network) return {indices_of(share), fmt::format("Nearest to physical GPU {}, through the CPU.", *gpu)};
  }

  drop_slow(nics);
  if (!one_network) return {{nics[0].index}, "The first of the best interfaces; EXPERTWAY_NICS selects others."};
  if (!user.gpu) return {{nics[user.host_rank % nics.size()].index}, "This machine's ranks take the NICs in turn."};
  std::map<int, int> loads;
  return {indices_of(share_out(nics, user.host_ranks, loads)[user.host_rank]),
          "The PCI topology hides the GPU, so this machine's ranks share the NICs evenly."};
}

}  // namespace expertway::net
