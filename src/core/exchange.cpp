#include "expertway/exchange.hpp"

#include "core/engine.hpp"
#include "core/operation.hpp"
#include "core/require.hpp"
#include "core/trace.hpp"
#include "memory/node.hpp"

namespace expertway {
namespace {

/// `make` runs under the lock too, since it looks at the calls in flight.
template <class Make>
auto send(Engine& engine, bool both, Make make) {
  const auto lock = engine.lock();
  auto operation = make();
  operation->send(both);
  // On the CPU the call has run by now.
  engine.check();
  return operation;
}

auto start_dispatch(const std::shared_ptr<Engine>& engine, bool both, const Tensor& x, const Tensor& topk_ids,
                    const std::shared_ptr<const Routing>& routing, const Tensor& topk_weights,
                    const DispatchOptions& options) {
  const TraceRange range(both ? "dispatch" : "send_dispatch");
  return send(*engine, both, [&] { return make_dispatch(engine, x, topk_ids, routing, topk_weights, options); });
}

auto start_combine(const std::shared_ptr<Engine>& engine, bool both, const Tensor& y, const Batch& batch,
                   const CombineOptions& options) {
  const TraceRange range(both ? "combine" : "send_combine");
  return send(*engine, both, [&] { return make_combine(engine, y, batch, options); });
}

}  // namespace

template <class Result>
const Result& Pending<Result>::receive(Stream stream) {
  const TraceRange range(std::is_same_v<Result, Batch> ? "receive_dispatch" : "receive_combine");
  const auto lock = operation_->engine().lock();
  operation_->receive(stream);
  operation_->engine().check();
  return operation_->result();
}

template <class Result>
const Result& Pending<Result>::result() const {
  if constexpr (std::is_same_v<Result, Batch>) {
    require(static_cast<bool>(operation_->result().x), "with exact sizes the outputs exist only after receive");
  }
  return operation_->result();
}

template <class Result>
bool Pending<Result>::reads_input() const {
  return operation_->reads_input();
}

template class Pending<Batch>;
template class Pending<Tensor>;

Exchange::Exchange(const Group& group, const Config& config) : engine_(std::make_shared<Engine>(group, config)) {}

Batch Exchange::dispatch(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                         const DispatchOptions& options) {
  return std::move(start_dispatch(engine_, true, x, topk_ids, nullptr, topk_weights, options)->result());
}

Batch Exchange::dispatch(const Tensor& x, const std::shared_ptr<const Routing>& routing, const Tensor& topk_weights,
                         const DispatchOptions& options) {
  return std::move(start_dispatch(engine_, true, x, {}, routing, topk_weights, options)->result());
}

Tensor Exchange::combine(const Tensor& y, const Batch& batch, const CombineOptions& options) {
  return std::move(start_combine(engine_, true, y, batch, options)->result());
}

Pending<Batch> Exchange::send_dispatch(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights,
                                       const DispatchOptions& options) {
  return Pending<Batch>(start_dispatch(engine_, false, x, topk_ids, nullptr, topk_weights, options));
}

Pending<Batch> Exchange::send_dispatch(const Tensor& x, const std::shared_ptr<const Routing>& routing,
                                       const Tensor& topk_weights, const DispatchOptions& options) {
  return Pending<Batch>(start_dispatch(engine_, false, x, {}, routing, topk_weights, options));
}

Pending<Tensor> Exchange::send_combine(const Tensor& y, const Batch& batch, const CombineOptions& options) {
  return Pending<Tensor>(start_combine(engine_, false, y, batch, options));
}

RouteCounts Exchange::count_routes(const Tensor& topk_ids, int experts, Stream stream) {
  const auto lock = engine_->lock();
  return engine_->count_routes(topk_ids, experts, stream);
}

void Exchange::barrier(Stream stream) {
  const TraceRange range("barrier");
  const auto lock = engine_->lock();
  engine_->barrier(stream);
}

Tensor Exchange::masked(const Tensor& out, Stream stream) {
  const auto lock = engine_->lock();
  return engine_->masked(out, stream);
}

void Exchange::mask(int rank, Stream stream) {
  const auto lock = engine_->lock();
  engine_->mask(rank, stream);
}

void Exchange::rejoin(const Group& group, Stream stream) {
  const auto lock = engine_->lock();
  engine_->rejoin(group, stream);
}

void Exchange::check() const { engine_->check(); }

void Exchange::synchronize(Stream stream) {
  const auto lock = engine_->lock();
  engine_->synchronize(stream);
  engine_->check();
}

int Exchange::rank() const { return engine_->rank(); }
int Exchange::size() const { return engine_->ranks(); }
int Exchange::sms() const { return engine_->sms(); }
int Exchange::max_sms() const { return engine_->capabilities().max_channels; }
int64_t Exchange::window_bytes() const { return engine_->config().window_bytes; }

std::vector<Traffic> Exchange::traffic() {
  const auto lock = engine_->lock();
  return engine_->traffic();
}

Statistics Exchange::statistics(Stream stream) {
  const auto lock = engine_->lock();
  return engine_->statistics(stream);
}

const std::vector<int>& Exchange::nodes() const { return engine_->nodes(); }
Mode Exchange::mode() const { return engine_->config().mode; }
int64_t Exchange::network_bytes() const {
  return engine_->network() != nullptr ? engine_->network()->region_bytes() : 0;
}

Transport Exchange::transport() const {
  const auto lock = engine_->lock();
  return engine_->proxy() != nullptr ? engine_->proxy()->transport() : Transport{};
}

std::vector<NetworkTraffic> Exchange::network_traffic() {
  const auto lock = engine_->lock();
  if (engine_->proxy() == nullptr) return std::vector<NetworkTraffic>(size());
  engine_->await_stream(nullptr);
  engine_->proxy()->drain();
  return engine_->network()->traffic();
}

std::vector<int> nodes_of(const Group& group, Device device) {
  require(group.rank >= 0 && group.rank < group.size && (group.size == 1 || group.all_gather != nullptr),
          "the group is rank {} of {}; expected a rank within it and, for several, an all_gather", group.rank,
          group.size);
  return find_nodes(group, device);
}

bool built_with_network() {
#ifdef EXPERTWAY_WITH_NETWORK
  return true;
#else
  return false;
#endif
}

bool built_with_cuda() {
#ifdef EXPERTWAY_WITH_CUDA
  return true;
#else
  return false;
#endif
}

}  // namespace expertway
