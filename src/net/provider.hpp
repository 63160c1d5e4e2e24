// Which of libfabric's providers a rank uses, and on which NICs.
#pragma once

#include <string>
#include <vector>

#include "net/library.hpp"
#include "net/nic_choice.hpp"
#include "net/settings.hpp"

namespace expertway::net {

struct Provider {
  const Library* library = nullptr;
  std::string name;      // libfabric's.
  bool sockets = false;  // The kernel carries the bytes, and goes on doing so after they have been handed over.
  bool ordered = false;  // A message does not overtake a write to the same endpoint.
  bool gpu_memory = false;
  std::vector<Info> nics;
  std::string reason;
};

struct ProviderNeeds {
  NicUser user;
  bool one_host = false;    // All ranks can reach each other over loopback.
  bool gpu_memory = false;  // A wish: a provider that cannot reach it is taken too.
};

/// Whether `find_provider` would have a device to choose. Throws if libfabric cannot be loaded.
bool has_device(const Settings& settings);

/// Throws if there is none, or if the settings cannot be followed.
Provider find_provider(const Settings& settings, const ProviderNeeds& needs);

}  // namespace expertway::net
