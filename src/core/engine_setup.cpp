// Creating an engine together with the other ranks, and rejoining them.
#include <algorithm>
#include <cmath>

#include "core/collective.hpp"
#include "core/engine.hpp"
#include "core/environment.hpp"
#include "core/meters.hpp"
#include "core/require.hpp"
#include "memory/node.hpp"
#include "memory/system.hpp"

namespace expertway {
namespace {

constexpr int64_t kMostWindowBytes = int64_t{64} << 30U;
constexpr int64_t kGpuPageBytes = 2 << 20;
constexpr double kLongestTimeoutSeconds = 1e9;

void check_config(const Config& config) {
  require(config.experts >= 0 && config.experts <= kMaxExperts, "experts is {}; expected 1 to {}", config.experts,
          kMaxExperts);
  require(config.topk >= 0 && config.topk <= kMaxTopk, "topk is {}; expected 1 to {}", config.topk, kMaxTopk);
  require(config.hidden >= 0 && config.hidden <= kMaxRowBytes, "hidden is {}; expected 1 to {}", config.hidden,
          kMaxRowBytes);
  require(config.max_tokens >= 0 && config.max_tokens <= kMaxTokens, "max_tokens is {}; expected 1 to {}",
          config.max_tokens, kMaxTokens);
  require(config.sms >= 0, "sms is {}; expected a positive number", config.sms);
  require(config.timeout_seconds > 0 && config.timeout_seconds <= kLongestTimeoutSeconds,
          "timeout is {}; expected a positive number of seconds, up to {}", config.timeout_seconds,
          kLongestTimeoutSeconds);
  require(config.window_bytes >= kLeastWindowBytes && config.window_bytes <= kMostWindowBytes,
          "window_bytes is {}; expected {} to {}", config.window_bytes, kLeastWindowBytes, kMostWindowBytes);
  require(config.device >= kCpu, "device is {}; expected kCpu or a CUDA ordinal", config.device);
}

std::unique_ptr<Backend> make_backend(const Config& config) {
  const Device device = config.device;
  if (device == kCpu) return make_cpu_backend(config.interrupted);
#ifdef EXPERTWAY_WITH_CUDA
  return make_cuda_backend(device);
#else
  raise(ErrorCode::kInvalidArgument,
        "device is cuda:{}, but this build has no CUDA kernels; install the CUDA toolkit and build again", device);
#endif
}

bool wants_statistics(const Config& config) {
  if (config.statistics) return *config.statistics;
  const auto variable = Variable::read("EXPERTWAY_STATISTICS");
  return variable && variable->flag();
}

}  // namespace

Engine::Engine(const Group& group, Config config) : config_(std::move(config)) {
  check_group(group);
  together(group, [&] {
    check_config(config_);
    settle_rank(group, config_);
    config_.mode = choose_mode(config_);
    backend_ = make_backend(config_);
    if (wants_statistics(config_)) meters_ = backend_->share({}, {0}, round_up<int64_t>(sizeof(Meters), kGpuPageBytes));
  });
  if (config_.device != kCpu) config_.window_bytes = round_up(config_.window_bytes, kGpuPageBytes);
  connect(group);
  log_connection("created");
}

void Engine::rejoin(const Group& group, Stream stream) {
  check_group(group);
  together(group, [&] {
    require_carrying_on("rejoin");
    require(in_flight_.empty() || has_ended(), "a call is in flight; receive it before rejoining");
    require(!backend_->capturing(stream), "an exchange cannot be rejoined during CUDA graph capture");
    backend_->synchronize_device();
  });
  connect(group);
  log_connection("rejoined");
}

void Engine::connect(const Group& group) {
  const bool rejoins = common_.windows != nullptr;
  const Members members = meet_members(group, config_);
  if (config_.carry_on) {
    // The window is this rank's alone, and stays where graphs expect it.
    together(group, [&] {
      if (rejoins) return;
      network_ = std::make_unique<Network>(members, config_);
      backend_->keep(backend_->share({}, {0}, network_->window_bytes()));
    });
  } else {
    if (std::ranges::max(members.nodes) > 0) network_ = std::make_unique<Network>(members, config_);
    backend_->keep(backend_->share(group, members.nodes, network_ ? network_->window_bytes() : config_.window_bytes));
  }
  agree_on_capabilities(group);
  if (!rejoins) lay_out(members, group.rank);
  const auto name = static_cast<uint32_t>(gather(group, random_name())[0]);
  Network::Connection connection = network_ ? network_->connect(group, members, *backend_) : Network::Connection();
  // In one step, so that a group that breaks leaves the exchange whole.
  together(group, [&] {
    auto* window = reinterpret_cast<std::byte*>(common_.control(rank()));
    if (network_) network_->adopt(std::move(connection), *backend_, window);
    if (rejoins) restart_calls(window);
    if (common_.meters != nullptr) reset_meters();
    name_ = name;
    nodes_.assign(ranks(), -1);
    for (int process = 0; process < group.size; ++process) nodes_[members.ranks[process]] = members.nodes[process];
  });
}

void Engine::agree_on_capabilities(const Group& group) {
  struct Offer {
    Capabilities now;
    Capabilities before;  // With `sms`, zero for a new rank.
    int sms;
  };
  Capabilities least = backend_->capabilities(group);
  least.max_channels = std::min(least.max_channels, kMaxChannels);
  const std::vector<Offer> offers = gather(group, Offer{least, capabilities_, sms_});
  for (const Offer& other : offers) {
    least.default_channels = std::min(least.default_channels, other.now.default_channels);
    least.max_channels = std::min(least.max_channels, other.now.max_channels);
    least.round_bytes = std::min(least.round_bytes, other.now.round_bytes);
    least.scratch_bytes = std::min(least.scratch_bytes, other.now.scratch_bytes);
  }
  const Offer& oldest = *std::ranges::max_element(offers, {}, &Offer::sms);
  if (oldest.sms == 0) {
    capabilities_ = least;
    sms_ = budget(config_.sms > 0 ? config_.sms : least.default_channels);
    return;
  }
  // Graphs hold the division of work that was chosen at first, so new ranks take that over.
  for (const Offer& other : offers) {
    require(other.sms == 0 || (other.sms == oldest.sms && other.before.round_bytes == oldest.before.round_bytes),
            "the group has ranks of different exchanges; create all but one of those anew");
  }
  require(oldest.sms <= least.max_channels && oldest.before.scratch_bytes <= least.scratch_bytes,
          "the exchange uses {} SMs with {} bytes of shared memory, but a rank of this group has only {} with {}",
          oldest.sms, oldest.before.scratch_bytes, least.max_channels, least.scratch_bytes);
  capabilities_ = oldest.before;
  capabilities_.max_channels = std::min(oldest.before.max_channels, least.max_channels);
  sms_ = oldest.sms;
}

void Engine::lay_out(const Members& members, int process) {
  common_.scratch_bytes = sizeof(Opening);
  if (network_) network_->reserve(common_);
  common_.rank = members.ranks[process];
  common_.ranks = Divisor::of(config_.size);
  common_.window_stride = static_cast<int64_t>(backend_->windows().stride);
  // As if earlier ranks whose windows are not mapped had them too, so that this rank finds its own by its number.
  const auto seat =
      config_.carry_on ? 0 : std::count(members.nodes.begin(), members.nodes.begin() + process, members.nodes[process]);
  common_.windows = backend_->windows().base + (seat - common_.rank) * common_.window_stride;
  common_.window = WindowLayout::of(config_.window_bytes, config_.size);
  common_.first_call = config_.first_call;
  // To carry on, a wait may have to outlast a peer's waits for every other rank, one after another.
  const double seconds = config_.timeout_seconds * (config_.carry_on ? config_.size + 1 : 1);
  common_.timeout_ns = std::llround(std::min(seconds, 2 * kLongestTimeoutSeconds) * 1e9);
  common_.report = backend_->report();
  common_.meters = reinterpret_cast<Meters*>(meters_.base);
  common_.count_traffic = config_.count_traffic;
}

void Engine::restart_calls(std::byte* window) {
  const std::vector<std::byte> zeros(std::max<int64_t>(sizeof(Control), common_.window.tagged_bytes()));
  backend_->write(window, zeros.data(), offsetof(Control, traffic));
  for (const int lane : {0, 1}) {
    backend_->write(window + common_.window.lane_offset(lane), zeros.data(), common_.window.tagged_bytes());
  }
  store_word(&common_.report->failed, 0);
  interrupted_ = false;
  in_flight_.clear();
}

}  // namespace expertway
