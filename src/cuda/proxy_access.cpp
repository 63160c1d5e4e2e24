#include "cuda/proxy_access.hpp"

#include <cstring>
#include <deque>
#include <vector>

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

class CudaCopier final : public net::Copier {
 public:
  explicit CudaCopier(Device device) {
    CudaDriver::check(cudaSetDevice(device), "use the GPU from the proxy");
    // Otherwise this thread's calls would break a graph that another thread is capturing.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    CudaDriver::check(cudaThreadExchangeStreamCaptureMode(&mode), "let the proxy run during a capture");
    cudaStream_t stream = nullptr;
    CudaDriver::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create the proxy's stream");
    // The mirror may be freed once this is gone, so its copies must have ended.
    stream_ = {stream, [](cudaStream_t ending) {
                 cudaStreamSynchronize(ending);
                 cudaStreamDestroy(ending);
               }};
  }

  void start(void* to, const void* from, size_t bytes) override {
    if (spare_.empty()) {
      cudaEvent_t event = nullptr;
      CudaDriver::check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
      spare_.emplace_back(event, cudaEventDestroy);
    }
    CudaDriver::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "copy for the network");
    CudaDriver::check(cudaEventRecord(spare_.back().get(), stream_.get()), "mark a copy");
    running_.push_back(std::move(spare_.back()));
    spare_.pop_back();
  }

  uint64_t ended() override {
    for (; !running_.empty(); running_.pop_front(), ++ended_) {
      const cudaError_t status = cudaEventQuery(running_.front().get());
      if (status == cudaErrorNotReady) break;
      CudaDriver::check(status, "copy for the network");
      spare_.push_back(std::move(running_.front()));
    }
    return ended_;
  }

  void flush() override {
    CudaDriver::check(cudaDeviceFlushGPUDirectRDMAWrites(cudaFlushGPUDirectRDMAWritesTargetCurrentDevice,
                                                         cudaFlushGPUDirectRDMAWritesToAllDevices),
                      "flush the NIC's writes");
  }

 private:
  std::shared_ptr<CUstream_st> stream_;
  std::deque<std::shared_ptr<CUevent_st>> running_;
  std::vector<std::shared_ptr<CUevent_st>> spare_;
  uint64_t ended_ = 0;
};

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

  [[nodiscard]] std::unique_ptr<net::Copier> make_copier() const override {
    return std::make_unique<CudaCopier>(device_);
  }

 private:
  Device device_;
  cudaDeviceProp properties_{};
};

}  // namespace

std::shared_ptr<net::Gpu> make_proxy_access(Device device) { return std::make_shared<CudaGpu>(device); }

}  // namespace expertway::cuda
