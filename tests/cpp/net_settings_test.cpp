// The network's environment variables, as people type them.
#include <gtest/gtest.h>

#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "expertway/error.hpp"
#include "net/settings.hpp"

namespace expertway::net {
namespace {

using Names = std::vector<std::string>;
using Map = std::map<int, Names>;
using Texts = std::initializer_list<const char*>;

constexpr const char* kOwnMap = "EXPERTWAY_NIC_MAP";
constexpr const char* kDeepEpMap = "DEEP_EP_DEVICE_TO_HCA_MAPPING";

/// With only these set.
Settings read_with(std::initializer_list<std::pair<const char*, const char*>> variables) {
  for (const char* name : {"EXPERTWAY_LIBFABRIC", "EXPERTWAY_PROVIDER", kOwnMap, kDeepEpMap, "EXPERTWAY_NICS",
                           "EXPERTWAY_TRAFFIC_CLASS", "EXPERTWAY_PROXY_THREADS", "EXPERTWAY_STAGED"}) {
    unsetenv(name);
  }
  for (const auto& [name, value] : variables) setenv(name, value, 1);
  return read_settings();
}

Settings read_with(const char* name, const char* value) { return read_with({{name, value}}); }

NicMap map_of(const Settings& settings) { return settings.nic_map.value_or(NicMap{}); }

void expect_refused(const char* name, Texts values, std::string_view expected) {
  for (const char* value : values) {
    try {
      read_with(name, value);
      ADD_FAILURE() << name << " accepted " << value;
    } catch (const Error& error) {
      const std::string message = error.what();
      EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument);
      EXPECT_TRUE(message.starts_with(std::string(name) + " is '" + value + "'; expected ")) << message;
      EXPECT_NE(message.find(expected), std::string::npos) << message;
    }
  }
}

TEST(Settings, EmptyIsUnset) {
  for (const char* empty : {"", " ", "\r", "\"\"", "''\r\n", ","}) {
    const Settings settings = read_with({{"EXPERTWAY_LIBFABRIC", empty},
                                         {"EXPERTWAY_PROVIDER", empty},
                                         {kOwnMap, empty},
                                         {"EXPERTWAY_NICS", empty},
                                         {"EXPERTWAY_TRAFFIC_CLASS", empty},
                                         {"EXPERTWAY_PROXY_THREADS", empty},
                                         {"EXPERTWAY_STAGED", empty}});
    EXPECT_EQ(settings.library, "libfabric.so.1");
    EXPECT_EQ(settings.provider, "");
    EXPECT_FALSE(settings.nic_map);
    EXPECT_EQ(settings.nics, Names{});
    EXPECT_FALSE(settings.traffic_class);
    EXPECT_EQ(settings.threads, 1);
    EXPECT_FALSE(settings.staged);
  }
}

TEST(Settings, LibraryKeepsItsCaseAndSpaces) {
  EXPECT_EQ(read_with("EXPERTWAY_LIBFABRIC", " \"/opt/My Fabric/libfabric.so\"\r").library,
            "/opt/My Fabric/libfabric.so");
}

TEST(Settings, ProvidersHaveTheirUsualNames) {
  const std::map<std::string, Names> spellings = {
      {"verbs", {"verbs", "IB", "InfiniBand", "RoCE\r", "\"verbs;ofi_rxm\"", "verbs; ofi_rxm"}},
      {"efa", {"efa", " EFA ", "efa,"}},
      {"cxi", {"cxi", "Slingshot"}},
      {"tcp", {"tcp", "'TCP'", "tcp;ofi_rxm", "net"}},
      {"", {"auto"}}};
  for (const auto& [provider, values] : spellings) {
    for (const std::string& value : values) {
      EXPECT_EQ(read_with("EXPERTWAY_PROVIDER", value.c_str()).provider, provider) << value;
    }
  }
}

TEST(Settings, UnsupportedTransportIsRefusedWithTheList) {
  expect_refused("EXPERTWAY_PROVIDER", {"shm", "udp", "ibgda", "efa-direct", "verbs;ofi_rxd", "efa,tcp", "^shm"},
                 "verbs (InfiniBand, RoCE), efa, cxi (Slingshot), tcp");
}

TEST(Settings, MapsAreReadHoweverTheyAreSpaced) {
  for (const char* name : {kOwnMap, kDeepEpMap}) {
    for (const char* value : {"0:mlx5_0:1,1:mlx5_1:1", "0:mlx5_0,1:mlx5_1", "1:mlx5_1:1;0:mlx5_0:1;",
                              "\"0:mlx5_0:1, 1:mlx5_1:1,\"\r", " 0 : mlx5_0 : 1 , 1:\tmlx5_1", "0:mlx5_0 1:mlx5_1",
                              "0:mlx5_0:1\r\n1:mlx5_1:1\r\n", "'0:mlx5_0','1:mlx5_1'", "00:mlx5_0,,01:mlx5_1"}) {
      const NicMap map = map_of(read_with(name, value));
      EXPECT_EQ(map.nics, (Map{{0, {"mlx5_0"}}, {1, {"mlx5_1"}}})) << value;
      EXPECT_EQ(map.variable, name);
    }
  }
}

TEST(Settings, GpuListedSeveralTimesGetsSeveralNics) {
  EXPECT_EQ(map_of(read_with(kOwnMap, "0:b,1:c,0:a")).nics, (Map{{0, {"b", "a"}}, {1, {"c"}}}));
}

TEST(Settings, OwnMapGoesBeforeDeepEps) {
  EXPECT_EQ(map_of(read_with({{kOwnMap, "0:a"}, {kDeepEpMap, "nonsense"}})).nics, (Map{{0, {"a"}}}));
  EXPECT_EQ(map_of(read_with({{kOwnMap, ""}, {kDeepEpMap, "0:b"}})).nics, (Map{{0, {"b"}}}));
}

TEST(Settings, MalformedMapIsRefused) {
  expect_refused(kDeepEpMap,
                 {"mlx5_0", "mlx5_0:1", "0", "0:", "0::1", "-1:mlx5_0", "gpu0:mlx5_0", "0=mlx5_0", "0-3:mlx5_0",
                  "0:mlx5_0:x", "0:mlx5_0:1:1:mlx5_1:1", "99999999999:mlx5_0", "0:1", "0:, 1:mlx5_1", "0: 1:mlx5_1"},
                 "GPU:device[:port]");
  expect_refused(kOwnMap, {"0:mlx5_0,mlx5_1"}, "but found 'mlx5_1'");
}

TEST(Settings, PortThatCannotBeSelectedIsRefused) {
  expect_refused(kOwnMap, {"0:mlx4_0:1,1:mlx4_0:2"}, "port 1 or no port in 'mlx4_0:2'");
  expect_refused("EXPERTWAY_NICS", {"mlx4_0:2", "mlx4_0:0"}, "port 1 or no port");
}

TEST(Settings, NicListsMayBeWrittenAsForNccl) {
  for (const char* value : {"mlx5_0,mlx5_1", "=mlx5_0:1,mlx5_1:1", "\"mlx5_0 mlx5_1\"", "mlx5_0; mlx5_1;\r",
                            "= mlx5_0, mlx5_1", "[\"mlx5_0\", \"mlx5_1\"]"}) {
    EXPECT_EQ(read_with("EXPERTWAY_NICS", value).nics, (Names{"mlx5_0", "mlx5_1"})) << value;
  }
  expect_refused("EXPERTWAY_NICS", {"^docker0,lo"}, "the NICs to use");
  expect_refused("EXPERTWAY_NICS", {"0:mlx5_0:1", ":1", "="}, "names as in 'mlx5_0,mlx5_1'");
}

TEST(Settings, NumbersAreWholeAndInRange) {
  for (const char* value : {"106", " 106\r", "'106'", "+106", "0106", "0x6a", "0X6A"}) {
    EXPECT_EQ(read_with("EXPERTWAY_TRAFFIC_CLASS", value).traffic_class, 106) << value;
  }
  EXPECT_EQ(read_with("EXPERTWAY_TRAFFIC_CLASS", "0").traffic_class, 0);
  EXPECT_EQ(read_with("EXPERTWAY_TRAFFIC_CLASS", "255").traffic_class, 255);
  EXPECT_EQ(read_with("EXPERTWAY_PROXY_THREADS", "8").threads, 8);
  expect_refused("EXPERTWAY_TRAFFIC_CLASS", {"256", "-1", "1.5", "1 06", "0x", "AF31", "4294967402"}, "from 0 to 255");
  expect_refused("EXPERTWAY_PROXY_THREADS", {"0", "9", "two", "2,4"}, "from 1 to 8");
}

TEST(Settings, SwitchTakesTheUsualWords) {
  for (const char* value : {"1", "true", "True", "YES", "on\r", "\"1\""}) {
    EXPECT_TRUE(read_with("EXPERTWAY_STAGED", value).staged) << value;
  }
  for (const char* value : {"0", "false", "False", "no", " OFF"}) {
    EXPECT_FALSE(read_with("EXPERTWAY_STAGED", value).staged) << value;
  }
  expect_refused("EXPERTWAY_STAGED", {"2", "maybe"}, "1, true, yes or on");
}

}  // namespace
}  // namespace expertway::net
