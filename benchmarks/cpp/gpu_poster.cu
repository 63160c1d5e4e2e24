#include <cuda_runtime.h>

#include <new>
#include <stdexcept>

#include "gpu_poster.hpp"

namespace expertway::benchmark {
namespace {

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

/// A block for each ring.
__global__ void post(net::Port port, uint64_t per_ring) {
  constexpr int64_t kMostCycles = 10'000'000'000;
  const auto ring = static_cast<int>(blockIdx.x);
  for (uint64_t command = threadIdx.x; command < per_ring; command += blockDim.x) {
    const uint64_t ticket = port.claim(ring);
    for (const int64_t start = clock64(); !port.has_room(ring, ticket);) {
      if (clock64() - start > kMostCycles) return;
    }
    port.publish(ring, ticket, {.peer = 1, .counter = 0});
  }
}

}  // namespace

std::shared_ptr<net::Board> pin_board() {
  void* memory = nullptr;
  if (cudaHostAlloc(&memory, sizeof(net::Board), cudaHostAllocMapped) != cudaSuccess) return nullptr;
  return {new (memory) net::Board(), cudaFreeHost};
}

void post_from_gpu(net::Board& board, uint64_t per_ring, int threads) {
  net::Tickets* tickets = nullptr;
  check(cudaMalloc(&tickets, sizeof(net::Tickets)));
  const std::shared_ptr<void> owner(tickets, cudaFree);
  check(cudaMemset(tickets, 0, sizeof(net::Tickets)));
  post<<<net::kRings, threads>>>({&board, tickets}, per_ring);
  check(cudaGetLastError());
  check(cudaDeviceSynchronize());
}

}  // namespace expertway::benchmark
