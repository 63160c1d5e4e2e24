// Any text in the network's variables, on any machine: the outcome is a usable choice or an error that names its cause.
#include "net/settings.hpp"

#include <fmt/format.h>

#include <array>
#include <cstdlib>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "expertway/error.hpp"
#include "net/nic_choice.hpp"
#include "net/port.hpp"
#include "target.hpp"

namespace expertway::fuzz {
namespace {

constexpr std::array kNics = {"mlx5_0", "mlx5_1", "MLX5_1", "mlx5_10", "rdmap16s27-rdm", "eth0", "docker0", "lo"};
constexpr std::array kFragments = {",",  ":",  " ",          "\t",         "\r\n",   ";",    "\"", "[", "]",
                                   "=",  "^",  "+",          "-",          "0",      "1",    "2",  "8", "255",
                                   "0x", "fF", "2147483647", "2147483648", "mlx5_0", "-rdm", "{}", "%s"};

std::string plain_word(Input& input) { return input.among(std::array{"tcp", "Verbs", "efa", "auto", "cxi"}); }
std::string plain_flag(Input& input) { return input.among(std::array{"1", "off", "True"}); }
std::string plain_number(Input& input) { return std::to_string(input.below(10)); }

std::string plain_list(Input& input) {
  std::string list;
  for (int items = 1 + input.below(4); items > 0; --items) list += fmt::format("{},", input.among(kNics));
  return list;
}

std::string plain_map(Input& input) {
  std::string map;
  for (int items = 1 + input.below(8); items > 0; --items) {
    map += fmt::format("{}:{}", (items - 1) % 4, input.among(kNics));
    map += input.one_in(2) ? ":1," : ",";
  }
  return map;
}

struct Setting {
  const char* name;
  std::string (*plain)(Input&);
};

constexpr std::array kSettings = {Setting{"EXPERTWAY_NIC_MAP", plain_map},
                                  Setting{"DEEP_EP_DEVICE_TO_HCA_MAPPING", plain_map},
                                  Setting{"EXPERTWAY_NICS", plain_list},
                                  Setting{"EXPERTWAY_PROVIDER", plain_word},
                                  Setting{"EXPERTWAY_TRAFFIC_CLASS", plain_number},
                                  Setting{"EXPERTWAY_PROXY_THREADS", plain_number},
                                  Setting{"EXPERTWAY_STAGED", plain_flag},
                                  Setting{"EXPERTWAY_LIBFABRIC", plain_word}};

/// A valid value with any number of edits, which can make any text of it.
std::string next_value(Input& input, const Setting& setting) {
  std::string text = setting.plain(input);
  while (input.one_in(3)) {
    const size_t place = input.below(std::min<size_t>(text.size() + 1, 256));
    const size_t removed = input.below(3);
    text.replace(place, removed, input.one_in(3) ? std::string(1, input.any<char>()) : input.among(kFragments));
  }
  return text;
}

/// Devices in a tree of up to four levels, of which the upper ones are the CPU's.
net::Topology next_topology(Input& input) {
  net::Topology topology(input.below(12));
  for (unsigned bus = 0; net::PciDevice& device : topology) {
    device.address.bus = bus++;
    device.is_gpu = input.one_in(2);
    device.link_speed = input.among(std::array{63.0F, 0.0F, 32.0F, 1.0F});
    device.path.resize(input.below(5));
    for (uint64_t& step : device.path) step = input.below(2);
    device.cpu_steps = input.below(device.path.size() + 1);
    if (input.one_in(2)) device.names = {input.among(kNics)};
  }
  return topology;
}

std::optional<net::PciAddress> next_address(Input& input) {
  if (input.one_in(4)) return std::nullopt;
  return net::PciAddress{.bus = static_cast<unsigned>(input.below(12))};
}

void check_settings(const net::Settings& settings) {
  insist(std::set<std::string>{"", "verbs", "efa", "cxi", "tcp"}.contains(settings.provider), "the provider is known");
  insist(settings.threads >= 1 && settings.threads <= net::kRings, "each thread has a ring");
  insist(static_cast<unsigned>(settings.traffic_class.value_or(0)) <= 255, "the traffic class is a byte");
  insist(!settings.library.empty(), "the library has a name");
  const auto check_names = [](const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      insist(!name.empty() && name.find_first_of(",: \t\r\n") == std::string::npos, "a NIC's name is one word");
    }
  };
  check_names(settings.nics);
  if (!settings.nic_map) return;
  insist(!settings.nic_map->nics.empty(), "a map has an entry");
  for (const auto& [gpu, names] : settings.nic_map->nics) {
    insist(gpu >= 0 && !names.empty(), "an entry gives a GPU a NIC");
    check_names(names);
  }
}

void check_choice(Input& input, const net::Settings& settings) {
  std::vector<net::Nic> offered(1 + input.below(16));
  for (net::Nic& nic : offered) nic = {input.among(kNics), next_address(input)};
  net::NicUser user{next_address(input), 0, 1 + input.below(5)};
  user.host_rank = input.below(user.host_ranks);
  const net::NicChoice choice =
      net::choose_nics(offered, user, settings, [&](bool /*with_names*/) { return next_topology(input); });

  insist(!choice.nics.empty() && !choice.reason.empty(), "a rank gets a NIC, and the reason");
  std::set<std::string> names;
  for (const int index : choice.nics) insist(names.insert(offered.at(index).name).second, "no NIC is chosen twice");
}

}  // namespace

bool try_input(Input input) {
  std::vector<std::string_view> given;
  for (const Setting& setting : kSettings) {
    unsetenv(setting.name);
    if (!input.one_in(4)) continue;
    setenv(setting.name, next_value(input, setting).c_str(), 1);
    given.emplace_back(setting.name);
  }
  try {
    const net::Settings settings = net::read_settings();
    check_settings(settings);
    check_choice(input, settings);
    return true;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    insist(error.code() == ErrorCode::kInvalidArgument, "a bad setting is an invalid argument");
    insist(std::ranges::any_of(given, [&](std::string_view name) { return message.starts_with(name); }),
           "the error names a variable that is set");
    return false;
  }
}

}  // namespace expertway::fuzz
