#pragma once

#include <memory>

#include "expertway/tensor.hpp"
#include "net/gpu.hpp"

namespace expertway::cuda {

/// The network's view of a GPU.
std::shared_ptr<net::Gpu> make_proxy_access(Device device);

}  // namespace expertway::cuda
