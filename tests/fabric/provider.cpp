#include "provider.hpp"

#include <charconv>
#include <cstdlib>
#include <initializer_list>

#include "rules.hpp"

namespace mock_fabric {
namespace {

constexpr int kRegisteredMemory = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

constexpr Provider kVerbs{.name = "verbs;ofi_rxm",
                          .fabric = "IB-0xfe80000000000000",
                          .nic_format = "mlx5_{}",
                          .address_format = FI_SOCKADDR_IB,
                          .address_bytes = 48,
                          .optional_mode = FI_CONTEXT,
                          .mr_mode = kRegisteredMemory,
                          .optional_mr_mode = FI_MR_LOCAL,
                          .orders = FI_ORDER_SAW | FI_ORDER_SAS | FI_ORDER_WAS | FI_ORDER_WAW | FI_ORDER_RMA_WAW,
                          .delivery = Delivery::kIgnored,
                          .largest_transfer = size_t{1} << 30U,
                          .inject_bytes = 256,
                          .depth = 64};

constexpr Provider kEfa{.name = "efa",
                        .fabric = "efa",
                        .nic_format = "rdmap{}s0-rdm",
                        .address_format = FI_ADDR_EFA,
                        .address_bytes = 32,
                        .optional_mode = FI_CONTEXT2,
                        .mr_mode = kRegisteredMemory,
                        .optional_mr_mode = FI_MR_LOCAL,
                        .orders = FI_ORDER_SAS,
                        .largest_transfer = SIZE_MAX,
                        .inject_bytes = 4096,
                        .depth = 128,
                        .has_wait_descriptor = false,
                        .target_needs_address = true};

// Its largest write is small, to have writes split. Like the real one, 4 GiB - 1, it is odd.
constexpr Provider kCxi{.name = "cxi",
                        .fabric = "cxi",
                        .nic_format = "cxi{}",
                        .address_format = FI_ADDR_CXI,
                        .address_bytes = 8,
                        .mr_mode = FI_MR_ENDPOINT | FI_MR_ALLOCATED,
                        .optional_mr_mode = FI_MR_PROV_KEY,
                        .orders = FI_ORDER_SAS | FI_ORDER_WAW | FI_ORDER_RMA_WAW,
                        .largest_transfer = (size_t{32} << 10U) - 1,
                        .inject_bytes = 192,
                        .depth = 32,
                        .guards_completion_queue = true};

Provider efa_direct() {
  Provider provider = kEfa;
  provider.fabric = "efa-direct";
  provider.mode = FI_CONTEXT2;
  provider.mr_mode |= FI_MR_LOCAL;
  provider.orders = FI_ORDER_NONE;
  provider.delivery = Delivery::kRefused;
  provider.largest_transfer = size_t{1} << 30U;
  provider.inject_bytes = 32;
  return provider;
}

std::string_view read_text(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? "" : text;
}

/// The first choice is the default.
std::string_view read_choice(const char* variable, std::initializer_list<std::string_view> choices) {
  const std::string_view text = read_text(variable);
  if (text.empty()) return *choices.begin();
  rule(std::ranges::count(choices, text) == 1, "{} is '{}'; expected one of {}", variable, text, choices);
  return text;
}

uint32_t read_number(const char* variable) {
  const std::string_view text = read_text(variable);
  uint32_t number = 1;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  rule(text.empty() || (error == std::errc() && end == text.end()), "{} is '{}'; expected a number", variable, text);
  return number;
}

}  // namespace

std::vector<Provider> read_providers() {
  const auto kind = read_choice("MOCK_FABRIC", {"verbs", "efa", "efa-direct", "cxi"});
  const auto gpu = read_choice("MOCK_FABRIC_GPU", {"none", "direct", "flush"});
  const auto lacks = read_choice("MOCK_FABRIC_LACKS", {"nothing", "rma", "delivery-complete", "send-after-write"});

  std::vector<Provider> providers;
  if (kind == "verbs") providers = {kVerbs};
  if (kind == "efa") providers = {efa_direct(), kEfa};  // As in libfabric 2, the one without guarantees comes first.
  if (kind == "efa-direct") providers = {efa_direct()};
  if (kind == "cxi") providers = {kCxi};

  for (Provider& provider : providers) {
    provider.seed = read_number("MOCK_FABRIC_SEED");
    provider.nics = static_cast<int>(read_number("MOCK_FABRIC_NICS"));
    if (provider.seed % 2 == 0) provider.optional_mode = provider.optional_mr_mode = 0;
    if (gpu != "none") {
      provider.gpu = gpu == "direct" ? GpuMemory::kDirect : GpuMemory::kFlush;
      provider.caps |= FI_HMEM;
    }
    if (lacks == "rma") provider.caps &= ~(FI_RMA | FI_WRITE | FI_REMOTE_WRITE);
    if (lacks == "delivery-complete") provider.delivery = Delivery::kRefused;
    if (lacks == "send-after-write") provider.orders &= ~FI_ORDER_SAW;
  }
  return providers;
}

}  // namespace mock_fabric
