#include "core/engine.hpp"

#include <algorithm>

#include "core/argument.hpp"
#include "core/atomics.hpp"
#include "core/require.hpp"
#include "cpu/backoff.hpp"
#include "cpu/interruption.hpp"

namespace expertway {

void Engine::check() const {
  if (!has_ended()) [[likely]]
    return;
  if (has_failed()) throw describe(common_.report->failure, rank(), network_ ? network_->breakage() : "");
  raise(ErrorCode::kInterrupted, "a wait on rank {} was interrupted. This exchange has ended; create a new one",
        rank());
}

/// `done` is given the number of the turn. The kernels have the deadline.
template <class Done>
void Engine::await_device(Done done) const {
  constexpr uint32_t kPatience = 64;
  cpu::Interruption interruption(config_.interrupted);
  for (uint32_t turns = 1; !done(turns); ++turns) {
    // Earlier kernels can take milliseconds, and a sleep would then keep the GPU idle for up to 100 microseconds.
    cpu::back_off(turns / kPatience);
    if (!interruption.poll()) continue;
    interrupted_ = true;
    Crossed<Call> call = rowless_call();
    call.steps = kInterrupt;
    call.fields[kKind] = last_kind_;
    launch(call, nullptr);
    check();
  }
}

int Engine::budget(int sms) const {
  require(sms >= 0, "sms is {}; expected a positive number", sms);
  return sms == 0 ? sms_ : std::min(sms, capabilities_.max_channels);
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

void Engine::admit(const std::shared_ptr<const Routing>& routing, Call& call) const {
  require(routing != nullptr, "the batch has no routing");
  require(routing->received, "the batch's dispatch has not been received yet");
  require(routing->rank == rank() && routing->ranks == ranks(),
          "the batch belongs to rank {} of {}, but this is rank {} of {}", routing->rank, routing->ranks, rank(),
          ranks());
  require(!routing->may_lack_ranks || routing->origin == name_,
          "the batch may lack masked ranks, so it works only with its own exchange, and until that is rejoined");
  Argument("the batch", routing->id, config_.device);
  // Such a batch is this exchange's, whose name changes while graphs keep theirs.
  call.fields[kOrigin] = routing->may_lack_ranks ? 0 : routing->origin;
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
  const Report& report = *common_.report;
  await_device([&](uint32_t turns) {
    const bool ended = turns % (1U << 16U) == 0 && !backend_->busy(std::nullopt);
    // Makes the sizes readable. Partner: `ExpertPlan::report_counts`.
    if (load_acquire(&report.counted) == serial) return true;
    check();
    if (ended) raise(ErrorCode::kSystem, "the dispatch ended without reporting its counts");
    return false;
  });
  return report;
}

void Engine::barrier(Stream stream) {
  Crossed<Call> call = rowless_call();
  prepare(call, CallKind::kBarrier, 1);
  call.meters = nullptr;  // A wait that the caller asks for says nothing about a peer.
  begin(call, kSend | kReceive, stream);
  check();
}

void Engine::require_carrying_on(std::string_view call) const {
  require(config_.carry_on, "{} needs an exchange that was created with carry_on", call);
}

Tensor Engine::masked(const Tensor& out, Stream stream) {
  require_carrying_on("masked");
  check();
  if (out) Argument("out", out, config_.device).dtype({DType::kInt32}).shape("[ranks]", {ranks()}).contiguous();
  Tensor result = out ? out : allocate(DType::kInt32, {ranks()}, stream);
  Crossed<Call> call = rowless_call();
  call.crossing.out_masked = result.as<int32_t>();
  launch(call, stream);
  return result;
}

void Engine::mask(int rank, Stream stream) {
  require_carrying_on("mask");
  require(rank >= 0 && rank < ranks() && rank != this->rank(), "rank is {}; expected 0 to {}, other than this one ({})",
          rank, ranks() - 1, this->rank());
  check();
  Crossed<Call> call = rowless_call();
  call.crossing.to_mask = rank;
  launch(call, stream);
}

// A launch tells the peers about the calls that finished before it. After the older of two calls in flight, the next
// launch may be a send half that needs the same from them, and it must not have to wait for their send halves.
void Engine::announce_finished(Stream stream) {
  Crossed<Call> call = rowless_call();
  call.unfinished = static_cast<int>(in_flight_.size());
  launch(call, stream);
}

void Engine::await_stream(Stream stream) const {
  await_device([&](uint32_t /*turns*/) { return !backend_->busy(stream); });
}

void Engine::synchronize(Stream stream) {
  await_stream(stream);
  // A write that cannot be delivered is the receiver's error, and this rank's in its next call.
  // To carry on, this rank must not be held up by a write to a stopped peer.
  if (network_ && !config_.carry_on) proxy()->drain();
}

RouteCounts Engine::count_routes(const Tensor& topk_ids, int experts, Stream stream) const {
  CountCall call;
  call.ids = read_ids(topk_ids, experts);
  call.tokens = static_cast<int>(topk_ids.shape[0]);
  call.topk = Divisor::of(static_cast<int>(topk_ids.shape[1]));
  call.ranks = common_.ranks;
  call.geometry.channels = Divisor::of(sms_);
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
