#include "cuda/proxy_access.hpp"

#include <cstring>

#include "core/portable.hpp"
#include "cuda/on_device.hpp"
#include "memory/cuda_driver.hpp"

namespace expertway::cuda {
namespace {

constexpr int kFirstMajorWithOrderedWrites = 9;
// On Grace the NIC and the flag take different paths into the GPU, and no flush orders them.
#ifdef __aarch64__
constexpr bool kTwoPaths = true;
#else
constexpr bool kTwoPaths = false;
#endif

class CudaGpu final : public net::Gpu {
 public:
  explicit CudaGpu(Device device) : device_(device) {
    CudaDriver::check(cudaGetDeviceProperties(&properties_, device), "describe the GPU");
  }

  [[nodiscard]] int ordinal() const override { return device_; }

  [[nodiscard]] net::PciAddress pci_address() const override {
    return {static_cast<unsigned>(properties_.pciDomainID), static_cast<unsigned>(properties_.pciBusID),
            static_cast<unsigned>(properties_.pciDeviceID), 0};
  }

  /// A relay's neighbours read its inboxes, so writes must be ordered for all devices, not only for their owner.
  [[nodiscard]] net::Visibility visibility() const override {
    if (kTwoPaths || !CudaDriver::get().reachable_by_nic(device_)) return net::Visibility::kNever;
    if (properties_.major >= kFirstMajorWithOrderedWrites &&
        properties_.gpuDirectRDMAWritesOrdering >= cudaGPUDirectRDMAWritesOrderingAllDevices) {
      return net::Visibility::kAtOnce;
    }
    const bool flushes = (properties_.gpuDirectRDMAFlushWritesOptions & cudaFlushGPUDirectRDMAWritesOptionHost) != 0;
    return flushes ? net::Visibility::kAfterFlush : net::Visibility::kNever;
  }

  [[nodiscard]] std::shared_ptr<void> pin(size_t bytes) const override {
    const OnDevice scope(device_);
    void* memory = nullptr;
    CudaDriver::check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable), "pin host memory");
    std::memset(memory, 0, bytes);
    return {memory, cudaFreeHost};
  }

  [[nodiscard]] std::optional<int> export_dmabuf(void* data, size_t bytes) const override {
    const auto export_range =
        CudaDriver::find<decltype(&cuMemGetHandleForAddressRange)>("cuMemGetHandleForAddressRange");
    const OnDevice scope(device_);
    int descriptor = -1;
    const CUresult result =
        export_range(&descriptor, bits_as<CUdeviceptr>(data), bytes, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    return result == CUDA_SUCCESS ? std::optional(descriptor) : std::nullopt;
  }

  void flush() const override {
    CudaDriver::check(cudaSetDevice(device_), "use the GPU from the proxy");
    // Otherwise this thread's calls would break a graph that another thread is capturing.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    CudaDriver::check(cudaThreadExchangeStreamCaptureMode(&mode), "let the proxy run during a capture");
    CudaDriver::check(cudaDeviceFlushGPUDirectRDMAWrites(cudaFlushGPUDirectRDMAWritesTargetCurrentDevice,
                                                         cudaFlushGPUDirectRDMAWritesToAllDevices),
                      "flush the NIC's writes");
  }

 private:
  Device device_;
  cudaDeviceProp properties_{};
};

}  // namespace

std::shared_ptr<net::Gpu> make_proxy_access(Device device) { return std::make_shared<CudaGpu>(device); }

}  // namespace expertway::cuda
