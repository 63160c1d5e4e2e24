// The device memory behind a `Routing`.
#pragma once

#include "core/engine.hpp"

namespace expertway {

/// Everything that the send half and the summary need. With `table_tokens`, the routes share the allocation.
void allocate_routing(const Engine& engine, Routing& routing, std::optional<int64_t> table_tokens, Stream stream);

/// The routes, once the ranks' `table_tokens` tokens have been counted.
void allocate_routes(const Engine& engine, Routing& routing, int64_t table_tokens, Stream stream);

RoutingView view_of(const Routing& routing);

/// Fills in what a dispatch or a combine takes from its routing, and sizes the scratch arrays that both have.
void follow_routing(RoutedCall& call, const Routing& routing);

}  // namespace expertway
