// The functions that libfabric exports, apart from `fi_fabric`.
#include <rdma/fabric.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "mock_fabric.hpp"
#include "provider.hpp"
#include "rules.hpp"

namespace mock_fabric {
namespace {

constexpr uint32_t kVersion = FI_VERSION(2, 0);
std::atomic<uint64_t> broken_rules = 0;

// Callers put strings of their own into an `fi_info`, so all of it is from malloc.
template <class T>
T* copy_of(const T* original) {
  auto* copy = static_cast<T*>(std::calloc(1, sizeof(T)));
  if (original != nullptr) *copy = *original;
  return copy;
}

char* copy_text(const char* text) { return text == nullptr ? nullptr : strdup(text); }

/// "verbs" names "verbs;ofi_rxm" too.
bool is_named(std::string_view name, const char* wanted) {
  return wanted == nullptr || name == wanted || name.substr(0, name.find(';')) == wanted;
}

int needed_mr_mode(const Provider& provider, const fi_info& hints) {
  return provider.mr_mode | (has_all(hints.caps, FI_HMEM) ? FI_MR_HMEM : 0);
}

bool satisfies(const Provider& provider, const std::string& nic, const fi_info& hints) {
  const fi_tx_attr& tx = *hints.tx_attr;
  const fi_rx_attr& rx = *hints.rx_attr;
  const fi_domain_attr& domain = *hints.domain_attr;
  return is_named(provider.name, hints.fabric_attr->prov_name) && is_named(provider.fabric, hints.fabric_attr->name) &&
         is_named(nic, domain.name) && has_all(provider.caps, hints.caps | tx.caps | rx.caps | domain.caps) &&
         has_all(hints.mode, provider.mode) && has_all(domain.mr_mode, needed_mr_mode(provider, hints)) &&
         has_all(provider.orders, tx.msg_order | rx.msg_order) &&
         (provider.delivery != Delivery::kRefused || !has_all(tx.op_flags, FI_DELIVERY_COMPLETE)) &&
         (hints.addr_format == FI_FORMAT_UNSPEC || hints.addr_format == provider.address_format) &&
         (hints.ep_attr->type == FI_EP_UNSPEC || hints.ep_attr->type == FI_EP_RDM) &&
         hints.ep_attr->max_msg_size <= provider.largest_transfer && tx.inject_size <= provider.inject_bytes &&
         std::max(tx.size, rx.size) <= kLargestQueue && std::max(tx.iov_limit, rx.iov_limit) <= 1 &&
         domain.data_progress != FI_PROGRESS_AUTO && domain.cq_data_size == 0;
}

/// Grants what the hints ask for, and no more.
fi_info* describe(const Provider& provider, const std::string& nic, const fi_info& hints, uint32_t version) {
  fi_info* info = fi_dupinfo(&hints);
  info->caps = hints.caps == 0 ? provider.caps & ~FI_HMEM : hints.caps;
  info->mode = provider.mode | (hints.mode & provider.optional_mode);
  info->addr_format = provider.address_format;
  info->ep_attr->type = FI_EP_RDM;
  info->ep_attr->max_msg_size = provider.largest_transfer;

  fi_tx_attr& tx = *info->tx_attr;
  fi_rx_attr& rx = *info->rx_attr;
  tx.caps = rx.caps = info->caps;
  tx.mode = rx.mode = info->mode;
  tx.iov_limit = tx.rma_iov_limit = rx.iov_limit = 1;
  tx.inject_size = provider.inject_bytes;
  tx.size = std::max(tx.size, provider.depth);
  rx.size = std::max(rx.size, provider.depth);

  fi_domain_attr& domain = *info->domain_attr;
  domain.mr_mode = needed_mr_mode(provider, hints) | (domain.mr_mode & provider.optional_mr_mode);
  domain.mr_key_size = kKeyBytes;
  domain.mr_iov_limit = 1;
  domain.data_progress = domain.control_progress = FI_PROGRESS_MANUAL;
  if (domain.threading == FI_THREAD_UNSPEC) domain.threading = FI_THREAD_DOMAIN;

  const auto rename = [](char*& name, std::string_view text) {
    std::free(name);
    name = strndup(text.data(), text.size());
  };
  rename(domain.name, nic);
  rename(info->fabric_attr->name, provider.fabric);
  rename(info->fabric_attr->prov_name, provider.name);
  info->fabric_attr->prov_version = kVersion;
  info->fabric_attr->api_version = version;
  return info;
}

int get_info(uint32_t version, const fi_info* given, fi_info** found) {
  *found = nullptr;
  if (version > kVersion) return -FI_ENOSYS;
  const std::vector<Provider> providers = read_providers();
  fi_info* hints = fi_dupinfo(given);
  if (given == nullptr) hints->mode = hints->domain_attr->mr_mode = -1;

  fi_info** last = found;
  for (const Provider& provider : providers) {
    for (int index = 0; index < provider.nics; ++index) {
      const std::string nic = fmt::format(fmt::runtime(provider.nic_format), index);
      if (!satisfies(provider, nic, *hints)) continue;
      *last = describe(provider, nic, *hints, version);
      last = &(*last)->next;
    }
  }
  fi_freeinfo(hints);
  return *found == nullptr ? -FI_ENODATA : 0;
}

}  // namespace

void report_broken_rule(std::string_view message) {
  ++broken_rules;
  fmt::print(stderr, "mock fabric: BROKEN RULE: {}\n", message);
}

}  // namespace mock_fabric

uint64_t mock_fabric_broken_rules() { return mock_fabric::broken_rules; }

uint32_t fi_version() { return mock_fabric::kVersion; }

const char* fi_strerror(int errnum) {
  if (errnum == FI_ETRUNC) return "Truncation error";
  if (errnum == FI_EOVERRUN) return "Queue has been overrun";
  return errnum < FI_ERRNO_OFFSET ? std::strerror(errnum) : "Unspecified error";
}

int fi_getinfo(uint32_t version, const char* /*node*/, const char* /*service*/, uint64_t /*flags*/,
               const fi_info* hints, fi_info** info) {
  return mock_fabric::kChecked<mock_fabric::get_info>(version, hints, info);
}

fi_info* fi_dupinfo(const fi_info* info) {
  using mock_fabric::copy_of;
  fi_info* copy = copy_of(info);
  copy->next = nullptr;
  copy->src_addr = copy->dest_addr = nullptr;
  copy->src_addrlen = copy->dest_addrlen = 0;
  copy->tx_attr = copy_of(copy->tx_attr);
  copy->rx_attr = copy_of(copy->rx_attr);
  copy->ep_attr = copy_of(copy->ep_attr);
  copy->domain_attr = copy_of(copy->domain_attr);
  copy->fabric_attr = copy_of(copy->fabric_attr);
  for (char** name : {&copy->domain_attr->name, &copy->fabric_attr->name, &copy->fabric_attr->prov_name}) {
    *name = mock_fabric::copy_text(*name);
  }
  return copy;
}

void fi_freeinfo(fi_info* info) {
  while (info != nullptr) {
    fi_info* next = info->next;
    for (void* part :
         std::initializer_list<void*>{info->domain_attr->name, info->fabric_attr->name, info->fabric_attr->prov_name,
                                      info->src_addr, info->dest_addr, info->tx_attr, info->rx_attr, info->ep_attr,
                                      info->domain_attr, info->fabric_attr, info}) {
      std::free(part);
    }
    info = next;
  }
}
