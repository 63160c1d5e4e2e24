#include "net/provider.hpp"

#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <string_view>

#include "core/require.hpp"

namespace expertway::net {
namespace {

struct Candidate {
  std::string_view setting;
  const char* name;
  bool sockets = false;
  /// Verbs confirms a write when the far NIC has it, so only this order says that it has reached memory.
  bool ordered = false;
  bool named_classes = false;  // It has a few traffic classes with names, in place of the IP header's.

  [[nodiscard]] bool allowed_by(const Settings& settings) const {
    return settings.provider.empty() || settings.provider == setting;
  }
};

// Best first. Up to libfabric 1.17, "tcp" needs rxm on top, and its faster rewrite is called "net".
constexpr std::array kCandidates = {
    Candidate{.setting = "cxi", .name = "cxi", .named_classes = true},
    Candidate{.setting = "efa", .name = "efa", .named_classes = true},
    Candidate{.setting = "verbs", .name = "verbs;ofi_rxm", .ordered = true},
    Candidate{.setting = "tcp", .name = "tcp", .sockets = true, .ordered = true},
    Candidate{.setting = "tcp", .name = "net", .sockets = true, .ordered = true},
    Candidate{.setting = "tcp", .name = "tcp;ofi_rxm", .sockets = true, .ordered = true},
};

Info make_hints(const Library& library, const Candidate& candidate, bool gpu_memory, uint32_t traffic_class) {
  Info hints = library.copy(nullptr);
  hints->caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_WRITE | FI_REMOTE_WRITE | (gpu_memory ? FI_HMEM : 0);
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = candidate.ordered ? FI_ORDER_SAW : 0;
  hints->tx_attr->tclass = hints->domain_attr->tclass = traffic_class;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->mr_mode =
      FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;
  hints->fabric_attr->prov_name = strdup(candidate.name);  // Freed with the hints.
  return hints;
}

enum class Scope : uint8_t { kLoopback, kLink, kWide };

Scope scope_of(const fi_info& info) {
  if (info.src_addr != nullptr && info.addr_format == FI_SOCKADDR_IN) {
    const uint32_t address = ntohl(static_cast<const sockaddr_in*>(info.src_addr)->sin_addr.s_addr);
    if (address >> 24U == IN_LOOPBACKNET) return Scope::kLoopback;
    if (address >> 16U == 0xa9feU) return Scope::kLink;  // 169.254
  } else if (info.src_addr != nullptr && info.addr_format == FI_SOCKADDR_IN6) {
    const in6_addr& address = static_cast<const sockaddr_in6*>(info.src_addr)->sin6_addr;
    if (IN6_IS_ADDR_LOOPBACK(&address)) return Scope::kLoopback;
    if (IN6_IS_ADDR_LINKLOCAL(&address)) return Scope::kLink;
  }
  return Scope::kWide;
}

std::string_view name_of(const Info& info) { return info->domain_attr->name; }

/// One entry for each NIC, with its IPv4 address if it has one.
std::vector<Info> list_nics(const Library& library, const Candidate& candidate, const Info& hints) {
  fi_info* first = nullptr;
  const int result = library.getinfo(library.api, nullptr, nullptr, 0, hints.get(), &first);
  if (result == -FI_ENODATA) return {};
  library.check(result, fmt::format("list the devices of {}", candidate.name));
  const Info list(first, library.freeinfo);

  std::vector<Info> nics;
  for (const fi_info* info = first; info != nullptr; info = info->next) {
    // A query also gives the layers on top of its provider, and variants that promise less.
    const std::string_view name = info->domain_attr->name;
    if (std::string_view(info->fabric_attr->prov_name) != candidate.name || name.ends_with("-xrc") ||
        std::string_view(info->fabric_attr->name) == "efa-direct" ||
        (candidate.sockets && scope_of(*info) == Scope::kLink)) {
      continue;
    }
    const auto same = std::ranges::find(nics, name, name_of);
    if (same == nics.end()) {
      nics.push_back(library.copy(info));
    } else if (info->addr_format == FI_SOCKADDR_IN && (*same)->addr_format != FI_SOCKADDR_IN) {
      *same = library.copy(info);
    }
  }
  return nics;
}

/// The classes with names stand for the code points that RFC 4594 gives them.
uint32_t traffic_class_for(const Candidate& candidate, int byte) {
  if (candidate.named_classes) {
    if (byte == 0) return FI_TC_BEST_EFFORT;
    if (byte == 32) return FI_TC_SCAVENGER;
    if (byte == 40) return FI_TC_BULK_DATA;
    if (byte == 184) return FI_TC_LOW_LATENCY;
    raise(ErrorCode::kInvalidArgument,
          "EXPERTWAY_TRAFFIC_CLASS is {}, and {} has only 0 (best effort), 32 (scavenger), 40 (bulk data) and 184 (low "
          "latency)",
          byte, candidate.name);
  }
  return FI_TC_DSCP | static_cast<uint32_t>(byte) >> 2U;  // The other two bits are for congestion notices.
}

/// A provider that ignores the class leaves it out of its answer.
std::vector<Info> list_with_class(const Library& library, const Candidate& candidate, bool gpu_memory, int byte) {
  const uint32_t wanted = traffic_class_for(candidate, byte);
  std::vector<Info> nics = list_nics(library, candidate, make_hints(library, candidate, gpu_memory, wanted));
  // cxi never reports the class, but applies or refuses it when an endpoint is opened.
  if (candidate.setting == "cxi") {
    for (const Info& info : nics) info->tx_attr->tclass = info->domain_attr->tclass = wanted;
  }
  std::erase_if(nics, [&](const Info& info) { return info->tx_attr->tclass != wanted; });
  require(!nics.empty(), "EXPERTWAY_TRAFFIC_CLASS is {}, which this libfabric's {} provider cannot apply{}", byte,
          candidate.name,
          candidate.setting == "verbs" ? ". For RoCE, set the device's default with cma_roce_tos instead" : "");
  return nics;
}

std::optional<PciAddress> pci_address_of(const fi_info& info) {
  if (info.nic == nullptr || info.nic->bus_attr == nullptr || info.nic->bus_attr->bus_type != FI_BUS_PCI) return {};
  const fi_pci_attr& pci = info.nic->bus_attr->attr.pci;
  return PciAddress{pci.domain_id, pci.bus_id, pci.device_id, pci.function_id};
}

void choose_among(Provider& provider, const Settings& settings, const ProviderNeeds& needs) {
  std::vector<Info> infos = std::move(provider.nics);
  const bool named = settings.nic_map || !settings.nics.empty();
  if (provider.sockets) {
    const auto loopback = [](const Info& info) { return scope_of(*info) == Scope::kLoopback; };
    if (needs.one_host && !named) {
      const auto found = std::ranges::find_if(infos, loopback);
      if (found == infos.end()) raise(ErrorCode::kSystem, "all ranks are on one machine, but its loopback is down");
      provider.nics = {*found};
      provider.reason = "All ranks are on one machine.";
      return;
    }
    if (!needs.one_host) std::erase_if(infos, loopback);
    if (infos.empty()) raise(ErrorCode::kSystem, "no network interface has an address that other machines can reach");
  }

  std::vector<Nic> offered;
  offered.reserve(infos.size());
  for (const Info& info : infos) offered.push_back({std::string(name_of(info)), pci_address_of(*info)});
  NicChoice choice = choose_nics(offered, needs.user, settings);
  if (provider.sockets && !named) choice.nics.resize(1);
  provider.nics.clear();
  for (const int index : choice.nics) provider.nics.push_back(infos.at(index));
  provider.reason = choice.reason;
}

}  // namespace

bool has_device(const Settings& settings) {
  const Library& library = load_library(settings.library);
  return std::ranges::any_of(kCandidates, [&](const Candidate& candidate) {
    return candidate.allowed_by(settings) &&
           !list_nics(library, candidate, make_hints(library, candidate, false, FI_TC_UNSPEC)).empty();
  });
}

Provider find_provider(const Settings& settings, const ProviderNeeds& needs) {
  const Library& library = load_library(settings.library);
  for (const Candidate& candidate : kCandidates) {
    if (!candidate.allowed_by(settings)) continue;
    for (const bool gpu_memory : {true, false}) {
      // Sockets would reach it by copies that wait for the very kernel that waits for them.
      if (gpu_memory && (!needs.gpu_memory || candidate.sockets)) continue;
      std::vector<Info> nics = list_nics(library, candidate, make_hints(library, candidate, gpu_memory, FI_TC_UNSPEC));
      if (nics.empty()) continue;
      if (settings.traffic_class) nics = list_with_class(library, candidate, gpu_memory, *settings.traffic_class);
      Provider provider{&library, candidate.name, candidate.sockets, candidate.ordered, gpu_memory, nics, {}};
      Settings chosen = settings;
      chosen.provider = candidate.setting;
      choose_among(provider, chosen, needs);
      return provider;
    }
  }
  constexpr std::string_view kNeeded =
      "reliable messages and remote writes (FI_EP_RDM, FI_MSG, FI_RMA, "
      "FI_DELIVERY_COMPLETE; for verbs and tcp also FI_ORDER_SAW)";
  require(settings.provider.empty(), "EXPERTWAY_PROVIDER is '{}', but {} has no such device with {}", settings.provider,
          settings.library, kNeeded);
  raise(ErrorCode::kSystem, "{} has no cxi, efa, verbs or tcp device with {}", settings.library, kNeeded);
}

}  // namespace expertway::net
