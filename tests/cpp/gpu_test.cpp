// Windows and round trips on GPUs. Ranks are processes, spread over the devices that there are.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expertway/exchange.hpp"
#include "memory/cuda_driver.hpp"
#include "support/round_trip.hpp"
#include "support/transfers.hpp"
#include "support/window_checks.hpp"

namespace expertway::test {
namespace {

int device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

// A child asks, because a process that has used CUDA cannot fork ranks that do.
bool has_gpu() {
  const pid_t child = fork();
  if (child == 0) _exit(device_count() > 0 ? 0 : 1);
  int status = 1;
  waitpid(child, &status, 0);
  return status == 0;
}

Memory use_gpu(int rank) {
  const Device device = rank % std::max(device_count(), 1);
  CudaDriver::check(cudaSetDevice(device), "use the GPU");
  return {.device = device,
          .allocate =
              [](size_t bytes) {
                void* data = nullptr;
                CudaDriver::check(cudaMalloc(&data, bytes), "allocate");
                return std::shared_ptr<void>(data, cudaFree);
              },
          .copy =
              [](void* to, const void* from, size_t bytes) {
                if (bytes > 0) CudaDriver::check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copy");
                CudaDriver::check(cudaStreamSynchronize(nullptr), "finish a copy");
              }};
}

// Starting CUDA is slow, so each process runs every scenario.
void run_every_scenario(const Group& group) {
  const Memory memory = use_gpu(group.rank);
  for (const Scenario& scenario : scenarios()) run_round_trips(group, scenario, memory);
  run_transfers(group, memory);
}

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    static const bool found = has_gpu();
    if (!found) GTEST_SKIP() << "this machine has no CUDA device";
  }
};

TEST_F(Gpu, WindowsReachEachOtherEvenAfterLackOfMemory) {
  run_ranks(Launch::kProcesses, 3, [](const Group& group) {
    constexpr size_t kBytes = 3'000'000;
    const Memory memory = use_gpu(group.rank);
    expect_error(ErrorCode::kSystem, "needs 1099511627776 bytes",
                 [&] { map_cuda_windows(group, memory.device, 1ULL << 40U); });
    // Static, so that it is released as the process exits.
    static Windows windows;
    for (int turn = 0; turn < 2; ++turn) {
      windows = map_cuda_windows(group, memory.device, kBytes);
      check_windows(group, windows, kBytes, memory);
    }
  });
}

TEST_F(Gpu, RoundTripsOfTwoRanks) { run_ranks(Launch::kProcesses, 2, run_every_scenario); }

TEST_F(Gpu, RoundTripsAcrossNodes) {
  if (!built_with_network()) GTEST_SKIP() << "Expertway was built without the network transport";
  run_ranks(Launch::kProcesses, 3, [](const Group& group) {
    setenv("EXPERTWAY_NODE", group.rank == 1 ? "b" : "a", 1);
    run_every_scenario(group);
  });
}

// In this process, where any debugger or sanitizer sees it. It must therefore be the last test.
TEST_F(Gpu, RoundTripsOfOneRank) { run_ranks(Launch::kThreads, 1, run_every_scenario); }

}  // namespace
}  // namespace expertway::test
