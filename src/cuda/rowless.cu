#include "core/channel.hpp"
#include "core/replicas.hpp"
#include "core/tally.hpp"
#include "cuda/team.cuh"

namespace expertway::cuda {

const void* barrier_kernel() { return reinterpret_cast<const void*>(run_channels<Call, float, true>); }
const void* count_kernel() { return reinterpret_cast<const void*>(run_channels<CountCall, float, true>); }
const void* map_kernel() { return reinterpret_cast<const void*>(run_channels<MapCall, float, true>); }

}  // namespace expertway::cuda
