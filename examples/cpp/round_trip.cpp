// A mixture-of-experts layer over MPI ranks, on the CPU, checked against the same layer computed locally.
#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>
#include <vector>

#include <expertway/exchange.hpp>

namespace {

using expertway::DType;
using expertway::kCpu;
using expertway::Tensor;

constexpr int kExperts = 16;
constexpr int kTopk = 4;
constexpr int64_t kHidden = 256;
constexpr int64_t kTokens = 100;

float run_expert(int expert, float value) { return std::tanh(value * static_cast<float>(expert + 1)); }

// Expertway uses MPI only through this all-gather, and only while the exchange is created.
expertway::Group world() {
  expertway::Group group;
  MPI_Comm_rank(MPI_COMM_WORLD, &group.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &group.size);
  group.all_gather = [](const void* mine, void* everyones, size_t bytes) {
    const int count = static_cast<int>(bytes);
    MPI_Allgather(mine, count, MPI_BYTE, everyones, count, MPI_BYTE, MPI_COMM_WORLD);
  };
  return group;
}

/// Whether this rank's result is right.
bool round_trip(const expertway::Group& group) {
  std::mt19937 random(group.rank);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> x(kTokens * kHidden);
  std::vector<int32_t> ids(kTokens * kTopk);
  std::vector<float> weights(kTokens * kTopk);
  std::ranges::generate(x, [&] { return uniform(random); });
  std::ranges::generate(ids, [&] { return static_cast<int32_t>(random() % kExperts); });
  std::ranges::generate(weights, [&] { return std::abs(uniform(random)); });

  expertway::Config config;
  config.experts = kExperts;
  expertway::Exchange exchange(group, config);
  const expertway::Batch batch =
      exchange.dispatch(Tensor::view(x.data(), DType::kFloat32, kCpu, {kTokens, kHidden}),
                        Tensor::view(ids.data(), DType::kInt32, kCpu, {kTokens, kTopk}),
                        Tensor::view(weights.data(), DType::kFloat32, kCpu, {kTokens, kTopk}));

  // The rows arrive grouped by expert, and the experts work on them in place.
  const auto [first_expert, end_expert] = expertway::expert_range(kExperts, group.size, group.rank);
  for (int local = 0; local < end_expert - first_expert; ++local) {
    float* first = batch.x.as<float>() + (batch.routing->offsets.as<int32_t>()[local] * kHidden);
    float* end = batch.x.as<float>() + (batch.routing->ends.as<int32_t>()[local] * kHidden);
    for (float* value = first; value != end; ++value) *value = run_expert(first_expert + local, *value);
  }
  const Tensor out = exchange.combine(batch.x, batch);

  int64_t right = 0;
  for (int64_t i = 0; i < kTokens * kHidden; ++i) {
    const int64_t token = i / kHidden;
    float expected = 0;
    for (int64_t choice = token * kTopk; choice < (token + 1) * kTopk; ++choice) {
      expected += weights[choice] * run_expert(ids[choice], x[i]);
    }
    if (std::abs(out.as<float>()[i] - expected) < 1e-5F) ++right;
  }
  std::cout << "rank " << group.rank << ": received " << batch.x.shape[0] << " rows; " << right << " of " << x.size()
            << " outputs are right\n";
  return right == std::ssize(x);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  bool right = false;
  try {
    right = round_trip(world());
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  MPI_Finalize();
  return right ? 0 : 1;
}
