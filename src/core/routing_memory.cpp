#include "core/routing_memory.hpp"

namespace expertway {
namespace {

template <class Record>
constexpr int64_t kIntsIn = sizeof(Record) / sizeof(int32_t);

}  // namespace

// One allocation serves all, because each costs the host microseconds.
void allocate_routing(const Engine& engine, Routing& routing, std::optional<int64_t> table_tokens, Stream stream) {
  const auto ints = [&](std::initializer_list<int64_t> shape) {
    return Tensor::view(nullptr, DType::kInt32, engine.config().device, shape);
  };
  routing.id = ints({kIntsIn<uint64_t>});
  routing.counts = routing.ends = ints({routing.local_experts});
  routing.offsets = ints({routing.local_experts + 1});
  routing.source_tokens = routing.source_ends = ints({routing.ranks});
  routing.source_starts = ints({routing.ranks + 1});
  routing.source_counts = ints({routing.ranks, routing.local_experts});
  routing.choices = ints({routing.tokens, routing.topk, kIntsIn<Choice>});
  routing.routes = ints({table_tokens.value_or(0), routing.topk, kIntsIn<Route>});

  const std::array parts{
      &routing.id,          &routing.counts,        &routing.ends,          &routing.offsets, &routing.source_tokens,
      &routing.source_ends, &routing.source_starts, &routing.source_counts, &routing.choices, &routing.routes};
  const auto padded_bytes = [](const Tensor* part) { return round_up<int64_t>(part->extent_bytes(), 16); };
  int64_t bytes = 0;
  for (const Tensor* part : parts) bytes += padded_bytes(part);
  const Tensor all = engine.allocate(DType::kInt32, {bytes / 4}, stream);
  auto* next = all.as<std::byte>();
  for (Tensor* part : parts) {
    part->data = next;
    part->owner = all.owner;
    next += padded_bytes(part);
  }
}

void allocate_routes(const Engine& engine, Routing& routing, int64_t table_tokens, Stream stream) {
  routing.routes = engine.allocate(DType::kInt32, {table_tokens, routing.topk, kIntsIn<Route>}, stream);
}

RoutingView view_of(const Routing& routing) {
  return {.id = routing.id.as<uint64_t>(),
          .choices = routing.choices.as<Choice>(),
          .routes = routing.routes.as<Route>(),
          .counts = routing.counts.as<int32_t>(),
          .offsets = routing.offsets.as<int32_t>(),
          .ends = routing.ends.as<int32_t>(),
          .source_tokens = routing.source_tokens.as<int32_t>(),
          .source_starts = routing.source_starts.as<int32_t>(),
          .source_counts = routing.source_counts.as<int32_t>(),
          .source_ends = routing.source_ends.as<int32_t>()};
}

void follow_routing(RoutedCall& call, const Routing& routing) {
  call.routing = view_of(routing);
  call.tokens = static_cast<int>(routing.tokens);
  call.topk = Divisor::of(routing.topk);
  call.layout = routing.layout;
  call.fields[kExperts] = routing.experts;
  call.fields[kTopk] = routing.topk;
  call.fields[kLayout] = static_cast<uint32_t>(routing.layout);
  call.fields[kExact] = routing.exact ? 1 : 0;
  call.fields[kTokens] = call.tokens;
  call.fields[kRowBytes] = call.row_bytes;
  call.reserve(call.share, 1);
  call.reserve(call.sources, routing.ranks);
}

}  // namespace expertway
