// The fixture of tests that run the proxy over real tcp on loopback.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "net/library.hpp"
#include "net/settings.hpp"

namespace expertway::test {

class OverTcp : public testing::Test {
 protected:
  void SetUp() override {
    clear_settings();
    setenv("EXPERTWAY_PROVIDER", "tcp", 1);
    net::load_library(net::read_settings().library);  // Once, and not in every forked rank.
  }
  void TearDown() override { clear_settings(); }

 private:
  /// EXPERTWAY_LIBFABRIC stays, so that any version can be tested.
  static void clear_settings() {
    for (const char* name : {"EXPERTWAY_PROVIDER", "EXPERTWAY_PROXY_THREADS", "EXPERTWAY_NICS", "EXPERTWAY_NIC_MAP",
                             "DEEP_EP_DEVICE_TO_HCA_MAPPING", "EXPERTWAY_TRAFFIC_CLASS", "EXPERTWAY_STAGED"}) {
      unsetenv(name);
    }
  }
};

}  // namespace expertway::test
