// Posts commands from a kernel.
#pragma once

#include <cstdint>
#include <memory>

#include "net/port.hpp"

namespace expertway::benchmark {

/// Null if there is no GPU.
std::shared_ptr<net::Board> pin_board();

/// Returns once `per_ring` bare signals have been posted to each ring, by `threads` threads for each.
void post_from_gpu(net::Board& board, uint64_t per_ring, int threads);

}  // namespace expertway::benchmark
