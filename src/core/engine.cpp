#include "core/engine.hpp"

#include <algorithm>
#include <cmath>

#include "core/argument.hpp"
#include "core/atomics.hpp"
#include "core/collective.hpp"
#include "core/require.hpp"
#include "cpu/backoff.hpp"
#include "memory/node.hpp"

namespace expertway {
namespace {

constexpr int64_t kLeastWindowBytes = 256 << 10;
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

/// Every rank sees the same values, so all throw or none does.
void require_agreement(const Group& group, const Config& config) {
  constexpr std::array kNames{
      "whether the device is a GPU",        "window_bytes", "first_call", "experts", "topk", "hidden", "sms",
      "the mode (1 is relay, 2 is direct)", "network_bytes"};
  const auto everyones =
      gather(group, std::array<int64_t, kNames.size()>{config.device == kCpu ? 0 : 1, config.window_bytes,
                                                       static_cast<int64_t>(config.first_call), config.experts,
                                                       config.topk, config.hidden, config.sms,
                                                       static_cast<int64_t>(config.mode), config.network_bytes});
  for (int rank = 1; rank < group.size; ++rank) {
    for (size_t field = 0; field < kNames.size(); ++field) {
      if (everyones[rank][field] == everyones[0][field]) continue;
      raise(ErrorCode::kMismatch, "ranks disagree about {}: rank 0 has {}, and rank {} has {}", kNames[field],
            everyones[0][field], rank, everyones[rank][field]);
    }
  }
}

}  // namespace

Engine::Engine(const Group& group, Config config) : config_(std::move(config)) {
  require(group.size >= 1 && group.size <= kMaxRanks, "the group has {} ranks; expected 1 to {}", group.size,
          kMaxRanks);
  require(group.rank >= 0 && group.rank < group.size, "rank is {}; expected 0 to {}", group.rank, group.size - 1);
  require(group.size == 1 || group.all_gather != nullptr, "a group of {} ranks needs an all_gather", group.size);
  together(group, [&] {
    check_config(config_);
    config_.mode = choose_mode(config_.mode);
    backend_ = make_backend(config_);
  });
  if (config_.device != kCpu) config_.window_bytes = round_up(config_.window_bytes, kGpuPageBytes);
  require_agreement(group, config_);

  nodes_ = find_nodes(group, config_.device);
  if (std::ranges::max(nodes_) > 0) network_ = std::make_unique<Network>(nodes_, config_);
  capabilities_ = backend_->connect(group, nodes_, network_ ? network_->window_bytes() : config_.window_bytes);
  capabilities_.max_channels = std::min(capabilities_.max_channels, kMaxChannels);
  for (const Capabilities& other : gather(group, capabilities_)) {
    capabilities_.default_channels = std::min(capabilities_.default_channels, other.default_channels);
    capabilities_.max_channels = std::min(capabilities_.max_channels, other.max_channels);
    capabilities_.round_bytes = std::min(capabilities_.round_bytes, other.round_bytes);
    capabilities_.scratch_bytes = std::min(capabilities_.scratch_bytes, other.scratch_bytes);
  }
  config_.sms = budget(config_.sms > 0 ? config_.sms : capabilities_.default_channels);

  common_.scratch_bytes = sizeof(Opening);
  common_.ranks = Divisor::of(group.size);
  common_.window_stride = static_cast<int64_t>(backend_->windows().stride);
  // As if earlier ranks on other nodes had windows too, so that this rank finds its own by its number.
  const auto seat = std::count(nodes_.begin(), nodes_.begin() + group.rank, nodes_[group.rank]);
  common_.windows = backend_->windows().base + (seat - group.rank) * common_.window_stride;
  common_.window = WindowLayout::of(config_.window_bytes, group.size);
  common_.rank = group.rank;
  common_.first_call = config_.first_call;
  common_.timeout_ns = std::llround(config_.timeout_seconds * 1e9);
  common_.report = backend_->report();
  common_.count_traffic = config_.count_traffic;
  if (network_) network_->connect(group, *backend_, reinterpret_cast<std::byte*>(common_.control(group.rank)));
}

void Engine::check() const {
  // Makes the fault readable. Partner: `tell_host`.
  if (load_acquire(&common_.report->failed) != 0) [[unlikely]] {
    throw describe(common_.report->failure, rank(), network_ ? network_->proxy().breakage() : "");
  }
}

int Engine::budget(int sms) const {
  require(sms >= 0, "sms is {}; expected a positive number", sms);
  return sms == 0 ? config_.sms : std::min(sms, capabilities_.max_channels);
}

void Engine::prepare(Call& call, CallKind kind, int sms) const {
  check();
  require(in_flight_.empty() || in_flight_.front() == begun_,
          "the call before last is still in flight; at most 2 can be, so receive it before starting another");
  call = common_;
  call.fields[kKind] = static_cast<uint32_t>(kind);
  call.fields[kBudget] = budget(sms);
}

Placement Engine::placement(int experts) const {
  experts = experts != 0 ? experts : config_.experts;
  require(experts != 0, "the number of experts is not known; give `experts` to the exchange or to this call");
  require(experts > 0 && experts <= kMaxExperts, "experts is {}; expected 1 to {}", experts, kMaxExperts);
  return Placement::of(experts, ranks());
}

Ids Engine::read_ids(const Tensor& topk_ids, int experts) const {
  Argument("topk_ids", topk_ids, config_.device)
      .dtype({DType::kInt64, DType::kInt32})
      .shape("[tokens, topk]", {Argument::kAny, config_.topk > 0 ? config_.topk : Argument::kAny})
      .contiguous();
  const int64_t tokens = topk_ids.shape[0];
  const int64_t topk = topk_ids.shape[1];
  require(topk >= 1 && topk <= kMaxTopk, "topk_ids has {} columns; expected 1 to {}", topk, kMaxTopk);
  require(tokens <= kMaxTokens && tokens * topk <= kMaxChoices,
          "topk_ids has {} tokens of {} choices; the limits are {} tokens and {} choices in all", tokens, topk,
          kMaxTokens, kMaxChoices);
  return {topk_ids.data, topk_ids.dtype == DType::kInt64, placement(experts)};
}

void Engine::admit(const std::shared_ptr<const Routing>& routing) const {
  require(routing != nullptr, "the batch has no routing");
  require(routing->received, "the batch's dispatch has not been received yet");
  require(routing->rank == rank() && routing->ranks == ranks(),
          "the batch belongs to rank {} of {}, but this is rank {} of {}", routing->rank, routing->ranks, rank(),
          ranks());
  Argument("the batch", routing->id, config_.device);
}

void Engine::require_scratch(const Launch& launch, int experts) const {
  require(launch.scratch_bytes <= capabilities_.scratch_bytes,
          "{} experts with topk {} on {} ranks need {} bytes of shared memory, but this GPU has {}", experts,
          launch.topk.value, ranks(), launch.scratch_bytes, capabilities_.scratch_bytes);
}

Tensor Engine::allocate(Tensor like, Stream stream) const {
  if (config_.allocator) {
    config_.allocator(like, stream);
  } else {
    backend_->allocate(like, stream);
  }
  return like;
}

Tensor Engine::allocate(DType dtype, std::initializer_list<int64_t> shape, Stream stream) const {
  return allocate(Tensor::view(nullptr, dtype, config_.device, shape), stream);
}

const Report& Engine::await_counts(uint64_t serial) const {
  constexpr uint32_t kPatience = 64;
  // The kernel has the deadline: it reports either the counts or a failure.
  const Report& report = *common_.report;
  // Makes the sizes readable. Partner: `ExpertPlan::report_counts`.
  const auto reported = [&] { return load_acquire(&report.counted) == serial; };
  for (uint32_t turns = 1; !reported(); ++turns) {
    // Earlier kernels can take milliseconds, and a sleep would then keep the GPU idle for up to 100 microseconds.
    cpu::back_off(turns / kPatience);
    const bool ended = turns % (1U << 16U) == 0 && !backend_->busy();
    check();
    if (ended && !reported()) raise(ErrorCode::kSystem, "the dispatch ended without reporting its counts");
  }
  return report;
}

void Engine::barrier(Stream stream) {
  Crossed<Call> call = rowless_call();
  prepare(call, CallKind::kBarrier, 1);
  begin(call, kSend | kReceive, stream);
  check();
}

// A launch tells the peers about the calls that finished before it. After the older of two calls in flight, the next
// launch may be a send half that needs the same from them, and it must not have to wait for their send halves.
void Engine::announce_finished(Stream stream) {
  Crossed<Call> call = rowless_call();
  call.unfinished = static_cast<int>(in_flight_.size());
  launch(call, stream);
}

void Engine::synchronize(Stream stream) {
  backend_->synchronize(stream);
  // A write that cannot be delivered is the receiver's error, and this rank's in its next call.
  if (network_) network_->proxy().drain();
}

RouteCounts Engine::count_routes(const Tensor& topk_ids, int experts, Stream stream) const {
  CountCall call;
  call.ids = read_ids(topk_ids, experts);
  call.tokens = static_cast<int>(topk_ids.shape[0]);
  call.topk = Divisor::of(static_cast<int>(topk_ids.shape[1]));
  call.ranks = common_.ranks;
  call.geometry.channels = Divisor::of(config_.sms);
  call.reserve(call.tally, call.ids.placement.experts + ranks());
  RouteCounts counts{allocate(DType::kInt32, {ranks()}, stream),
                     allocate(DType::kInt32, {call.ids.placement.experts}, stream),
                     allocate(DType::kBool, {call.tokens, ranks()}, stream)};
  call.tokens_per_rank = counts.tokens_per_rank.as<int32_t>();
  call.choices_per_expert = counts.choices_per_expert.as<int32_t>();
  call.token_in_rank = counts.token_in_rank.as<uint8_t>();
  backend_->launch(call, stream);
  return counts;
}

std::vector<Traffic> Engine::traffic() const {
  require(config_.count_traffic, "traffic is counted only if the exchange is created with count_traffic");
  static_assert(sizeof(Traffic) == sizeof(Control::traffic) / kMaxRanks);
  std::vector<Traffic> traffic(ranks());
  backend_->read(traffic.data(), &common_.control(rank())->traffic, traffic.size() * sizeof(Traffic));
  return traffic;
}

}  // namespace expertway
