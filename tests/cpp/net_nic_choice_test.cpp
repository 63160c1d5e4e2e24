// The choice of NICs, on machines that hwloc reads from XML.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <random>
#include <set>

#include "expertway/error.hpp"
#include "memory/system.hpp"
#include "net/nic_choice.hpp"

namespace expertway::net {
namespace {

using Names = std::vector<std::string>;
using Shares = std::vector<Names>;

/// What is plugged into one port.
struct Part {
  enum Kind { kGpu, kNic, kNvSwitch, kBmcDisplay, kSwitch } kind;
  std::string name;
  float link_speed = 63;
  std::vector<Part> below;
};
using NumaNode = std::vector<Part>;

Part gpu() { return {Part::kGpu}; }
Part nic(std::string name, float link_speed = 63) { return {Part::kNic, std::move(name), link_speed}; }
Part pcie_switch(std::vector<Part> below) { return {.kind = Part::kSwitch, .below = std::move(below)}; }

/// Stands in for this machine while it lives. Two NUMA nodes make a package, and each part has its own host bridge.
class Machine {
 public:
  std::vector<PciAddress> gpus;
  std::vector<Nic> offered;
  Settings settings;

  explicit Machine(const std::vector<NumaNode>& nodes = {NumaNode()}) {
    const auto cpu_part = [](const char* type, size_t first, size_t count, const std::string& inside) {
      return fmt::format(R"(<object type="{0}" os_index="{1}" cpuset="{2:#x}" complete_cpuset="{2:#x}" )"
                         R"(nodeset="{2:#x}" complete_nodeset="{2:#x}">{3}</object>)",
                         type, first, ((1U << count) - 1) << first, inside);
    };
    std::string packages;
    for (size_t first = 0; first < nodes.size(); first += 2) {
      const size_t count = std::min<size_t>(2, nodes.size() - first);
      std::string groups;
      for (size_t node = first; node < first + count; ++node) {
        std::string inside = cpu_part("NUMANode", node, 1, "") + cpu_part("PU", node, 1, "");
        for (const Part& part : nodes[node]) inside += bridge(0, port(part));
        groups += cpu_part("Group", node, 1, inside);
      }
      packages += cpu_part("Package", first, count, groups);
    }
    std::ofstream(file_) << "<topology version=\"2.0\">" << cpu_part("Machine", 0, nodes.size(), packages)
                         << "</topology>\n";
    setenv("HWLOC_XMLFILE", file_.c_str(), 1);
  }
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine() {
    unsetenv("HWLOC_XMLFILE");
    unlink(file_.c_str());
  }

  [[nodiscard]] Names names(const NicUser& user, const TopologyReader& read = read_topology) const {
    Names chosen;
    for (const int index : choose_nics(offered, user, settings, read).nics) chosen.push_back(offered.at(index).name);
    return chosen;
  }

  /// Every worker believes that it is alone, so only its GPU can tell it from the others.
  [[nodiscard]] Shares of_gpus(const TopologyReader& read = read_topology) const {
    Shares shares;
    for (const PciAddress& address : gpus) shares.push_back(names({address}, read));
    return shares;
  }

  [[nodiscard]] Shares of_ranks(int ranks, std::optional<PciAddress> address = {}) const {
    Shares shares(ranks);
    for (int rank = 0; rank < ranks; ++rank) shares[rank] = names({address, rank, ranks});
    return shares;
  }

  [[nodiscard]] std::string reason(const NicUser& user) const { return choose_nics(offered, user, settings).reason; }

  [[nodiscard]] std::string refusal(const NicUser& user) const {
    try {
      return "accepted: " + reason(user);
    } catch (const Error& error) {
      return error.what();
    }
  }

  void hide_addresses() {
    for (Nic& one : offered) one.pci.reset();
  }

 private:
  std::string bridge(int upstream, const std::string& inside) {
    return fmt::format(R"(<object type="Bridge" bridge_type="{}-1" bridge_pci="0000:[00-ff]" )"
                       R"(pci_busid="{:04x}:00:00.0" pci_type="0604 [1000:c030] [0000:0000] 00">{}</object>)",
                       upstream, ++domain_, inside);
  }

  std::string port(const Part& part) {
    if (part.kind == Part::kSwitch) {
      std::string ports;
      for (const Part& below : part.below) ports += port(below);
      return bridge(1, bridge(1, ports));
    }
    const PciAddress address{++domain_, 0x1a, 2, 1};
    if (part.kind == Part::kGpu) gpus.push_back(address);
    if (part.kind == Part::kNic) offered.push_back({part.name, address});
    constexpr std::array kIds = {"0302 [10de:2330]", "0207 [15b3:1021]", "0680 [10de:22a3]", "0300 [1a03:2000]"};
    const std::string name = fmt::format(R"(<object type="OSDev" name="{}" osdev_type="2"/>)", part.name);
    return bridge(1, fmt::format(R"(<object type="PCIDev" pci_busid="{:04x}:1a:02.1" pci_type="{} [0000:0000] 00" )"
                                 R"(pci_link_speed="{}">{}</object>)",
                                 address.domain, kIds.at(part.kind), part.link_speed, part.name.empty() ? "" : name));
  }

  std::filesystem::path file_ = std::filesystem::temp_directory_path() / fmt::format("machine-{}.xml", random_name());
  unsigned domain_ = 0;
};

/// Two GPUs and two NICs under each switch, beside things that are neither.
std::vector<NumaNode> paired() {
  return {{{Part::kBmcDisplay},
           {Part::kNvSwitch},
           nic("mlx5_9"),
           pcie_switch({gpu(), gpu(), nic("mlx5_0"), nic("mlx5_1")})},
          {pcie_switch({nic("mlx5_2"), gpu(), nic("mlx5_3"), gpu()})}};
}

constexpr PciAddress kHiddenGpu{0xffff, 1, 0, 0};

TEST(NicChoice, EquallyNearGpusGetDifferentNicsAndNoneTheFarOne) {
  Machine machine(paired());
  const Shares expected = {{"mlx5_0"}, {"mlx5_1"}, {"mlx5_2"}, {"mlx5_3"}};
  EXPECT_EQ(machine.of_gpus(), expected);
  EXPECT_EQ(machine.reason({machine.gpus[2]}), "On a PCIe switch with physical GPU 2.");
  machine.hide_addresses();
  EXPECT_EQ(machine.of_gpus(), expected);
}

TEST(NicChoice, MisleadingRankNumbersChangeNothing) {
  Machine machine(paired());
  EXPECT_EQ(machine.of_ranks(2, machine.gpus[1]), Shares(2, {"mlx5_1"}));
  machine.settings.nic_map = {"MAP", {{0, {"mlx5_3"}}, {1, {"mlx5_2"}}}};
  EXPECT_EQ(machine.of_ranks(2, machine.gpus[0]), Shares(2, {"mlx5_3"}));
  EXPECT_EQ(machine.of_ranks(2, machine.gpus[1]), Shares(2, {"mlx5_2"}));
}

TEST(NicChoice, GpusAreNumberedInPciOrderWhateverTheirNumaNodes) {
  Machine machine(paired());
  // The second NUMA node has the lower addresses.
  std::string xml;
  std::getline(std::ifstream(std::getenv("HWLOC_XMLFILE")), xml);
  xml.replace(xml.find(fmt::format("{:04x}:1a", machine.gpus[3].domain)), 4, "0000");
  std::ofstream(std::getenv("HWLOC_XMLFILE")) << xml;
  machine.gpus[3].domain = 0;
  machine.settings.nic_map = {"MAP", {{0, {"mlx5_0"}}, {1, {"mlx5_1"}}, {2, {"mlx5_2"}}, {3, {"mlx5_3"}}}};
  EXPECT_EQ(machine.of_gpus(), (Shares{{"mlx5_1"}, {"mlx5_2"}, {"mlx5_3"}, {"mlx5_0"}}));
}

TEST(NicChoice, MapOverridesEverything) {
  Machine machine(paired());
  machine.settings.nics = {"mlx5_0"};
  machine.settings.nic_map = {"MAP", {{0, {"mlx5_9", "MLX5_2", "mlx5_9"}}, {1, {"mlx5_7"}}}};
  EXPECT_EQ(machine.names({machine.gpus[0]}), (Names{"mlx5_9", "mlx5_2"}));
  EXPECT_EQ(machine.reason({machine.gpus[0]}), "Set by MAP for physical GPU 0.");
  EXPECT_EQ(machine.refusal({machine.gpus[1]}),
            "MAP names the NIC 'mlx5_7', but the provider offers only mlx5_0, mlx5_1, mlx5_2, mlx5_3, mlx5_9");
  EXPECT_EQ(machine.refusal({machine.gpus[3]}), "MAP has no entry for physical GPU 3; it lists only 0, 1");
  EXPECT_EQ(machine.refusal({{}, 2, 3}), "MAP has no entry for rank 2 of this machine; it lists only 0, 1");
}

TEST(NicChoice, ListNarrowsTheChoice) {
  Machine machine(paired());
  machine.settings.nics = {"mlx5_3", "mlx5_1", "mlx5_0"};
  EXPECT_EQ(machine.of_gpus(), (Shares{{"mlx5_0"}, {"mlx5_1"}, {"mlx5_3"}, {"mlx5_3"}}));
  machine.settings.nics = {"mlx5_0", "mlx5"};
  EXPECT_TRUE(machine.refusal({}).starts_with("EXPERTWAY_NICS names the NIC 'mlx5', but")) << machine.refusal({});
}

TEST(NicChoice, GpuGetsAllTheNicsOfItsSwitch) {
  const Names first = {"rdmap16s27-rdm", "rdmap17s27-rdm", "rdmap18s27-rdm", "rdmap19s27-rdm"};
  Machine machine({{pcie_switch({nic(first[0]), nic(first[1]), nic(first[2]), nic(first[3]), gpu()}),
                    pcie_switch({nic("rdmap32s27-rdm"), gpu()})}});
  EXPECT_EQ(machine.of_gpus(), (Shares{first, {"rdmap32s27-rdm"}}));
  machine.settings.nic_map = {"MAP", {{0, {"rdmap17s27"}}, {1, {"rdmap16s27-rdm"}}}};
  EXPECT_EQ(machine.of_gpus(), (Shares{{first[1]}, {first[0]}}));
}

TEST(NicChoice, GpusShareTheirSwitchsOnlyNic) {
  const Machine machine({{nic("far"), pcie_switch({gpu(), gpu(), nic("near")})}});
  EXPECT_EQ(machine.of_gpus(), Shares(2, {"near"}));
}

TEST(NicChoice, NearerGpuChoosesFirst) {
  const Machine machine({{pcie_switch({gpu(), pcie_switch({nic("inner"), gpu()}), nic("outer")})}});
  EXPECT_EQ(machine.of_gpus(), (Shares{{"outer"}, {"inner"}}));
}

TEST(NicChoice, NicsBehindTheCpuAreSplitByNumaNodeThenByPackage) {
  const Machine machine({{gpu(), gpu(), nic("a"), nic("b"), nic("c"), nic("d"), nic("odd")},
                         {nic("management", 8), gpu(), gpu(), gpu(), nic("e"), nic("f")},
                         {gpu()},
                         {nic("g")}});
  EXPECT_EQ(machine.of_gpus(), (Shares{{"a", "b"}, {"c", "d"}, {"e"}, {"f"}, {"e"}, {"g"}}));
  EXPECT_EQ(machine.reason({machine.gpus[1]}), "Nearest to physical GPU 1, through the CPU.");
}

TEST(NicChoice, HiddenPciLeavesTheRanksOfTheMachine) {
  Machine machine;
  for (unsigned bus = 0; bus < 4; ++bus)
    machine.offered.push_back({fmt::format("mlx5_{}", 11 - bus), PciAddress{0, bus}});
  EXPECT_EQ(machine.of_ranks(2, kHiddenGpu), (Shares{{"mlx5_8", "mlx5_9"}, {"mlx5_10", "mlx5_11"}}));
  machine.settings.nic_map = {"MAP", {{0, {"mlx5_11"}}, {1, {"mlx5_8"}}}};
  EXPECT_EQ(machine.of_ranks(2, kHiddenGpu), (Shares{{"mlx5_11"}, {"mlx5_8"}}));
  EXPECT_EQ(machine.reason({kHiddenGpu}), "Set by MAP for rank 0 of this machine, whose GPU the PCI topology hides.");
}

TEST(NicChoice, DamagedTopologyFileStillGivesAChoice) {
  const Machine machine({{nic("a"), nic("b")}});
  std::ofstream(std::getenv("HWLOC_XMLFILE")) << "<topology";
  EXPECT_EQ(machine.of_ranks(2, kHiddenGpu), (Shares{{"a"}, {"b"}}));
}

TEST(NicChoice, CpuRanksTakeTurns) {
  Machine machine({{nic("mlx5_0"), nic("mlx5_1")}});
  machine.offered.push_back(machine.offered[0]);  // Once for each of its addresses.
  EXPECT_EQ(machine.of_ranks(3), (Shares{{"mlx5_0"}, {"mlx5_1"}, {"mlx5_0"}}));
}

TEST(NicChoice, RanksAgreeOnOneInterfaceUnlessToldOtherwise) {
  Machine machine({{nic("eno1", 0.5), nic("ens10"), gpu()}, {nic("ens9"), gpu()}});
  machine.hide_addresses();
  machine.settings.provider = "tcp";
  for (const char* name : {"lo", "docker0", "bond0", "br-1f2e"}) machine.offered.push_back({name});
  EXPECT_EQ(machine.of_ranks(2), Shares(2, {"ens9"}));
  EXPECT_EQ(machine.of_gpus(), Shares(2, {"ens9"}));
  machine.settings.nics = {"ens9", "ens10"};
  EXPECT_EQ(machine.of_ranks(2), (Shares{{"ens9"}, {"ens10"}}));
  EXPECT_EQ(machine.of_gpus(), (Shares{{"ens10"}, {"ens9"}}));
}

TEST(NicChoice, InterfacesWithoutAnAddressAreRankedByKind) {
  Machine machine({NumaNode{gpu()}});
  machine.settings.provider = "tcp";
  for (const char* better : {"lo", "veth3", "docker0", "eth1", "bond0"}) {
    machine.offered.push_back({better});
    EXPECT_EQ(machine.of_gpus(), Shares{{better}});
  }
}

TEST(NicChoice, NamesThatDifferOnlyInCaseStayApart) {
  Machine machine({{nic("enP1s0"), nic("enp1s0")}});
  machine.settings.nic_map = {"MAP", {{0, {"enp1s0"}}, {1, {"enP1s0"}}}};
  EXPECT_EQ(machine.of_ranks(2), (Shares{{"enp1s0"}, {"enP1s0"}}));
}

TEST(NicChoice, TopologyIsReadOnlyIfItMatters) {
  int reads = 0;
  const TopologyReader counted = [&](bool with_names) {
    ++reads;
    return read_topology(with_names);
  };
  Machine machine(paired());
  EXPECT_EQ(machine.names({}, counted), Names{"mlx5_0"});
  machine.offered = {{"lo"}, {"eth0"}, {"docker0"}};
  EXPECT_EQ(machine.names({machine.gpus[0]}, counted), Names{"eth0"});
  machine.settings.nic_map = {"MAP", {{0, {"lo"}}}};
  EXPECT_EQ(machine.names({}, counted), Names{"lo"});
  EXPECT_EQ(reads, 0);
  EXPECT_EQ(machine.names({machine.gpus[0]}, counted), Names{"lo"});
  EXPECT_EQ(reads, 1);
}

TEST(NicChoice, ThreadsMayReadThisMachineAtOnce) {
  std::array<std::future<Topology>, 4> readers;
  for (auto& reader : readers) reader = std::async(std::launch::async, read_topology, true);
  const Topology own = read_topology(true);
  for (auto& reader : readers) {
    EXPECT_TRUE(std::ranges::equal(reader.get(), own, {}, &PciDevice::address, &PciDevice::address));
  }
}

TEST(NicChoice, NonsenseIsRefused) {
  Machine machine({NumaNode{nic("a")}});
  EXPECT_EQ(machine.refusal({{}, 2, 2}), "rank 2 is not among this machine's 2");
  machine.offered.clear();
  EXPECT_EQ(machine.refusal({}), "the provider offers no NIC");
}

/// Remembers where it puts things, as text that two devices share as far as they share a package, node and switches.
struct RandomTree {
  std::mt19937 random;
  std::vector<std::string> gpu_places;
  std::map<std::string, std::string> nic_places;

  std::vector<Part> grow(const std::string& place) {
    std::vector<Part> parts(random() % 5);
    for (char label = 'a'; Part& part : parts) {
      const auto kind = random() % (place.size() < 5 ? 3 : 2);
      if (kind == 0) {
        part = gpu();
        gpu_places.push_back(place);
      } else if (kind == 1) {
        part = nic(fmt::format("nic{}", nic_places.size()));
        nic_places[part.name] = place;
      } else {
        part = pcie_switch(grow(place + label++));
      }
    }
    return parts;
  }

  /// To each GPU.
  [[nodiscard]] std::vector<ptrdiff_t> nearness(const std::string& name) const {
    std::vector<ptrdiff_t> steps(gpu_places.size());
    std::ranges::transform(gpu_places, steps.begin(), [&](const std::string& place) {
      return std::ranges::mismatch(place, nic_places.at(name)).in1 - place.begin();
    });
    return steps;
  }
};

TEST(NicChoice, RandomMachinesGetNearAndEvenShares) {
  int checked = 0;
  for (unsigned seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    RandomTree tree{std::mt19937(seed)};
    std::vector<NumaNode> nodes(1 + seed % 4);
    for (size_t node = 0; node < nodes.size(); ++node) nodes[node] = tree.grow(fmt::format("{}{}", node / 2, node));
    Machine machine(nodes);
    if (machine.offered.empty() || machine.gpus.empty()) continue;
    ++checked;
    const TopologyReader read = [topology = read_topology(false)](bool) { return Topology(topology); };
    const Shares shares = machine.of_gpus(read);

    std::map<std::string, int> loads;
    for (size_t index = 0; index < shares.size(); ++index) {
      ptrdiff_t nearest = 0;
      for (const Nic& one : machine.offered) nearest = std::max(nearest, tree.nearness(one.name)[index]);
      EXPECT_FALSE(shares[index].empty());
      for (const std::string& name : shares[index]) {
        EXPECT_EQ(tree.nearness(name)[index], nearest) << name;
        ++loads[name];
      }
    }
    std::map<std::vector<ptrdiff_t>, std::set<int>> equally_near;
    for (const Nic& one : machine.offered) equally_near[tree.nearness(one.name)].insert(loads[one.name]);
    for (const auto& [nearness, seen] : equally_near) EXPECT_LE(*seen.rbegin() - *seen.begin(), 1);

    std::ranges::shuffle(machine.offered, tree.random);
    EXPECT_EQ(machine.of_gpus(read), shares);
  }
  EXPECT_GT(checked, 100);
}

}  // namespace
}  // namespace expertway::net
