#pragma once

#include "expertway/tensor.hpp"
#include "memory/cuda_driver.hpp"

namespace expertway {

/// Makes a GPU the current one for a scope.
class OnDevice {
 public:
  explicit OnDevice(Device device) : device_(device) {
    CudaDriver::check(cudaGetDevice(&before_), "find a GPU");
    if (before_ != device_) CudaDriver::check(cudaSetDevice(device_), "select the exchange's GPU");
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice(OnDevice&&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  OnDevice& operator=(OnDevice&&) = delete;
  ~OnDevice() {
    if (before_ != device_) cudaSetDevice(before_);
  }

 private:
  Device device_;
  Device before_ = 0;
};

}  // namespace expertway
