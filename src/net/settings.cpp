#include "net/settings.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>
#include <utility>

#include "core/environment.hpp"
#include "core/require.hpp"
#include "net/port.hpp"

namespace expertway::net {
namespace {

constexpr std::array kProviders = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"auto", ""},
    {"verbs", "verbs"},
    {"verbs;ofi_rxm", "verbs"},
    {"ib", "verbs"},
    {"ibverbs", "verbs"},
    {"infiniband", "verbs"},
    {"roce", "verbs"},
    {"efa", "efa"},
    {"cxi", "cxi"},
    {"slingshot", "cxi"},
    {"tcp", "tcp"},
    {"tcp;ofi_rxm", "tcp"},
    {"net", "tcp"},
});

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find_first_of(separators, start), text.size());
    parts.emplace_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

std::optional<int> parse_natural(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  const bool hexadecimal = text.starts_with("0x");
  if (hexadecimal) text.remove_prefix(2);
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, hexadecimal ? 16 : 10);
  if (error != std::errc() || end != text.data() + text.size() || number < 0) return std::nullopt;
  return number;
}

/// Blanks separate items as commas do, except beside a colon.
std::vector<std::string> items_of(const Variable& variable) {
  std::string tight;
  for (const char c : variable.value) {
    const auto blank = [](char other) { return other == ' ' || other == '\t'; };
    while (c == ':' && !tight.empty() && blank(tight.back())) tight.pop_back();
    if (!blank(c) || !tight.ends_with(':')) tight += c;
  }
  std::vector<std::string> parts = split(tight, kPadding);
  std::erase(parts, "");
  return parts;
}

int to_number(const Variable& variable, int least, int most) {
  const int number = parse_natural(variable.lowered()).value_or(-1);
  if (number < least || number > most) variable.refuse(fmt::format("a whole number from {} to {}", least, most));
  return number;
}

std::string to_provider(const Variable& variable) {
  std::string word = variable.lowered();
  std::erase(word, ' ');
  for (const auto& [alias, provider] : kProviders) {
    if (word == alias) return std::string(provider);
  }
  variable.refuse("verbs (InfiniBand, RoCE), efa, cxi (Slingshot), tcp or auto");
}

/// The device of "mlx5_0" or "mlx5_0:1". None if the text has another form.
std::optional<std::string> to_device(const Variable& variable, std::string_view text) {
  const std::vector<std::string> fields = split(text, ":");
  if (fields.empty() || fields.size() > 2 || fields[0].empty()) return std::nullopt;
  if (parse_natural(fields[0])) return std::nullopt;  // A port or a GPU, where the name was left out.
  const std::optional<int> port = fields.size() == 2 ? parse_natural(fields[1]) : 1;
  if (!port) return std::nullopt;
  if (*port != 1) {
    variable.refuse(
        fmt::format("port 1 or no port in '{}', since libfabric selects devices and not their ports", text));
  }
  return fields[0];
}

std::vector<std::string> to_nics(const Variable& variable) {
  if (variable.value.starts_with('^')) variable.refuse("the NICs to use; those to avoid cannot be listed with '^'");
  constexpr std::string_view kForm = "names as in 'mlx5_0,mlx5_1' or 'eth0'";
  std::vector<std::string> nics;
  for (std::string item : items_of(variable)) {
    // NCCL's lists ask for exact names with '='. These are always exact.
    if (item.starts_with('=')) item.erase(0, 1);
    if (item.empty()) continue;
    const std::optional<std::string> device = to_device(variable, item);
    if (!device) variable.refuse(fmt::format("{}, but found '{}'", kForm, item));
    nics.push_back(*device);
  }
  if (nics.empty()) variable.refuse(kForm);
  return nics;
}

NicMap to_map(const Variable& variable) {
  NicMap map{std::string(variable.name), {}};
  for (const std::string& item : items_of(variable)) {
    const size_t colon = item.find(':');
    const std::optional<int> gpu = parse_natural(item.substr(0, colon));
    const std::optional<std::string> device =
        gpu && colon != std::string::npos ? to_device(variable, item.substr(colon + 1)) : std::nullopt;
    if (!gpu || !device) {
      variable.refuse(fmt::format("entries GPU:device[:port] as in '0:mlx5_0:1,1:mlx5_1:1', but found '{}'", item));
    }
    map.nics[*gpu].push_back(*device);
  }
  return map;
}

}  // namespace

Settings read_settings() {
  Settings settings;
  if (const auto library = Variable::read("EXPERTWAY_LIBFABRIC")) settings.library = library->value;
  if (const auto provider = Variable::read("EXPERTWAY_PROVIDER")) settings.provider = to_provider(*provider);
  if (const auto own = Variable::read("EXPERTWAY_NIC_MAP")) {
    settings.nic_map = to_map(*own);
  } else if (const auto deep_ep = Variable::read("DEEP_EP_DEVICE_TO_HCA_MAPPING")) {
    settings.nic_map = to_map(*deep_ep);
  }
  if (const auto nics = Variable::read("EXPERTWAY_NICS")) settings.nics = to_nics(*nics);
  if (const auto traffic = Variable::read("EXPERTWAY_TRAFFIC_CLASS"))
    settings.traffic_class = to_number(*traffic, 0, 255);
  if (const auto threads = Variable::read("EXPERTWAY_PROXY_THREADS")) settings.threads = to_number(*threads, 1, kRings);
  if (const auto staged = Variable::read("EXPERTWAY_STAGED")) settings.staged = staged->flag();
  return settings;
}

}  // namespace expertway::net
