// Sets a proxy up, together with the other ranks.
#include "net/proxy.hpp"

#include <algorithm>
#include <array>
#include <mutex>
#include <string_view>
#include <utility>

#include "core/collective.hpp"
#include "core/log.hpp"
#include "core/require.hpp"
#include "memory/node.hpp"
#include "net/worker.hpp"

namespace expertway::net {
namespace {

/// What each rank tells the others before they exchange addresses.
struct Profile {
  std::array<char, 32> provider{};
  uint32_t address_format = 0;
  int threads = 0;
  int nics = 0;
  size_t region_bytes = 0;
  uint64_t token = 0;
  RankSet partners;
};

void require_agreement(const std::vector<Profile>& profiles) {
  const Profile& first = profiles[0];
  for (size_t rank = 0; rank < profiles.size(); ++rank) {
    const Profile& other = profiles[rank];
    const auto same = [&](std::string_view what, const auto& of_first, const auto& of_other) {
      require(of_first == of_other, "the ranks disagree about {}: rank 0 has {} and rank {} has {}", what, of_first,
              rank, of_other);
    };
    same("the provider (EXPERTWAY_PROVIDER)", std::string_view(first.provider.data()),
         std::string_view(other.provider.data()));
    same("EXPERTWAY_PROXY_THREADS", first.threads, other.threads);
    same("the bytes of the network's region", first.region_bytes, other.region_bytes);
    require(first.address_format == other.address_format,
            "the NICs of ranks 0 and {} have different kinds of address, such as IPv4 and IPv6; choose others with "
            "EXPERTWAY_NICS",
            rank);
    for (size_t peer = 0; peer < profiles.size(); ++peer) {
      require(!other.partners[peer] || profiles[peer].partners[rank],
              "rank {} has rank {} as a partner, but not the other way round", rank, peer);
    }
  }
}

ProviderNeeds needs_of(const std::vector<Place>& places, int rank, const Gpu* gpu, const Settings& settings) {
  // Network namespaces have interfaces of their own, but may still share the machine's RDMA devices.
  const auto on_this_machine = [&](const Place& place) { return place.boot_id == places[rank].boot_id; };
  ProviderNeeds needs;
  needs.user.host_rank = static_cast<int>(std::count_if(places.begin(), places.begin() + rank, on_this_machine));
  needs.user.host_ranks = static_cast<int>(std::ranges::count_if(places, on_this_machine));
  needs.one_host = std::ranges::all_of(places, [&](const Place& place) { return place.same_host(places[rank]); });
  if (gpu != nullptr) {
    needs.user.gpu = gpu->pci_address();
    needs.gpu_memory = !settings.staged && gpu->visibility() != Visibility::kNever;
  }
  return needs;
}

void mention_sockets(const Transport& transport) {
  static std::once_flag once;
  std::call_once(once, [&] {
    write_log(LogLevel::kWarning,
              fmt::format("libfabric found no RDMA device, so nodes are connected by tcp over {}. Set "
                          "EXPERTWAY_PROVIDER=tcp to silence this.",
                          transport.nics.front()));
  });
}

class FabricProxy final : public Proxy {
 public:
  FabricProxy(const Group& group, const ProxyConfig& config) {
    const std::vector<Place> places = gather_places(group);
    Settings settings;
    std::vector<Endpoints> endpoints;  // By thread, then NIC.
    std::vector<Card> cards;           // By NIC, then thread.
    together(group, [&] {
      settings = read_settings();
      hub_ = std::make_unique<Hub>(group, config);
      const ProviderNeeds needs = needs_of(places, group.rank, config.gpu.get(), settings);
      provider_ = find_provider(settings, needs);
      short_of_cores_ = !config.gpu && usable_cores() < needs.user.host_ranks * (1 + settings.threads);
      endpoints = open_endpoints(settings);
      for (size_t nic = 0; nic < provider_.nics.size(); ++nic) {
        for (const Endpoints& of_thread : endpoints) cards.push_back(of_thread[nic]->card());
      }
    });

    const std::vector<Profile> profiles = gather(group, profile(settings.threads));
    require_agreement(profiles);
    cards.resize(static_cast<size_t>(std::ranges::max(profiles, {}, &Profile::nics).nics) * settings.threads);
    std::vector<Card> all_cards(cards.size() * group.size);
    if (group.size > 1) group.all_gather(cards.data(), all_cards.data(), cards.size() * sizeof(Card));

    // Some providers drop what comes from an unknown address, so all ranks know all before any sends.
    together(group, [&] {
      for (int thread = 0; thread < settings.threads; ++thread) {
        const auto card_of = [&](int rank, int nic) {
          return all_cards[rank * cards.size() + static_cast<size_t>(nic) * settings.threads + thread];
        };
        const std::vector<Route> routes = make_routes(endpoints[thread], profiles, card_of);
        workers_.push_back(
            std::make_unique<Worker>(*hub_, provider_, std::move(endpoints[thread]), routes, thread, settings.threads));
      }
    });
    together(group, [&] {
      if (!run(Errand::kConnect)) raise(ErrorCode::kSystem, "{}", breakage());
      hub_->mark_connected();
    });
    if (group.rank == 0 && provider_.sockets && settings.provider.empty()) mention_sockets(transport());
  }

  ~FabricProxy() override {
    try {
      run(Errand::kDrain);
      run(Errand::kSayGoodbye);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): out of memory, and peers cope without a goodbye.
    }
  }

  [[nodiscard]] Board* board() const override { return &hub_->board(); }
  [[nodiscard]] std::byte* exposed() const override { return hub_->exposed(); }

  void wake() override {
    for (const auto& worker : workers_) worker->wake();
  }

  bool help() override {
    if (!short_of_cores_) return false;
    for (const auto& worker : workers_) worker->help();
    return true;
  }

  bool drain() override { return run(Errand::kDrain); }

  [[nodiscard]] std::string breakage() const override { return hub_->breakage(); }

  [[nodiscard]] Transport transport() const override {
    Transport transport{provider_.name, {}, provider_.reason, hub_->staged()};
    for (const Info& nic : provider_.nics) transport.nics.emplace_back(nic->domain_attr->name);
    return transport;
  }

  [[nodiscard]] std::vector<NetworkTraffic> traffic() const override {
    std::vector<NetworkTraffic> all;
    for (const Hub::Traffic& sent : std::span(hub_->traffic).first(hub_->ranks)) {
      all.push_back({sent.bytes, sent.writes, sent.signals});
    }
    return all;
  }

 private:
  std::vector<Endpoints> open_endpoints(const Settings& settings) {
    const auto open_all = [&](const Gpu* gpu) {
      const std::span region(hub_->exposed(), hub_->config.region_bytes);
      std::vector<Endpoints> all(settings.threads);
      for (Endpoints& endpoints : all) {
        for (const Info& nic : provider_.nics)
          endpoints.push_back(std::make_unique<Endpoint>(provider_, nic, region, gpu));
      }
      return all;
    };
    if (provider_.gpu_memory) {
      try {
        return open_all(hub_->config.gpu.get());
      } catch (const Error& error) {
        // Providers offer GPU memory without knowing whether the kernel lets their NIC reach it.
        provider_.reason += fmt::format(" Staged, since {}.", error.what());
      }
    }
    if (hub_->config.gpu || settings.staged) hub_->stage();
    return open_all(nullptr);
  }

  [[nodiscard]] Profile profile(int threads) const {
    Profile profile{.address_format = provider_.nics.front()->addr_format,
                    .threads = threads,
                    .nics = static_cast<int>(provider_.nics.size()),
                    .region_bytes = hub_->config.region_bytes,
                    .token = hub_->token,
                    .partners = hub_->partners};
    provider_.name.copy(profile.provider.data(), profile.provider.size() - 1);
    return profile;
  }

  /// A pair of ranks has as many paths as the one with more NICs has NICs, and both see the same paths.
  template <class CardOf>
  std::vector<Route> make_routes(const Endpoints& endpoints, const std::vector<Profile>& profiles,
                                 CardOf card_of) const {
    std::vector<Route> routes(profiles.size());
    const int nics = static_cast<int>(endpoints.size());
    for (int rank = 0; rank < hub_->ranks; ++rank) {
      if (!hub_->peers[rank]) continue;
      routes[rank].token = profiles[rank].token;
      for (int path = 0; path < std::max(nics, profiles[rank].nics); ++path) {
        Endpoint& endpoint = *endpoints[path % nics];
        routes[rank].paths.push_back({&endpoint, endpoint.add_peer(card_of(rank, path % profiles[rank].nics))});
      }
    }
    return routes;
  }

  /// On all threads at once.
  bool run(Errand errand) {
    const std::scoped_lock lock(errand_mutex_);
    std::array<std::future<bool>, kRings> answers;
    for (size_t index = 0; index < workers_.size(); ++index) answers[index] = workers_[index]->ask(errand);
    const auto answered = [](const std::future<bool>& answer) {
      return !answer.valid() || answer.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    };
    // Most drains have nothing to wait for, and then need no switch of threads.
    if (!help() || !std::ranges::all_of(answers, answered)) wake();
    bool done = true;
    for (size_t index = 0; index < workers_.size(); ++index) done &= answers[index].get();
    return done && breakage().empty();
  }

  std::unique_ptr<Hub> hub_;
  Provider provider_;
  bool short_of_cores_ = false;
  std::mutex errand_mutex_;
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace

std::unique_ptr<Proxy> connect(const Group& group, const ProxyConfig& config) {
  return std::make_unique<FabricProxy>(group, config);
}

}  // namespace expertway::net
