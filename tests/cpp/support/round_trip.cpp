#include "round_trip.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "expertway/exchange.hpp"

namespace expertway::test {
namespace {

constexpr int kExperts = 11;  // Uneven over any number of ranks that the tests use.
constexpr int kTopk = 4;

using Values = std::vector<double>;

/// What an expert multiplies by. Like all values here it is a small integer, so that sums are exact even in BF16.
double gain(int expert) { return 1 + (expert % 3); }

/// What a rank sends home for a column. In the compact layout it has one for other ranks' columns too.
double value_for(int rank, int token, int column) { return 1 + rank + (10 * column) + (100 * token); }

/// One rank's inputs, which any rank can work out.
struct Inputs {
  Inputs(const Scenario& scenario, int rank, int routing_seed, int row_seed) {
    std::mt19937 random((routing_seed * kMaxRanks) + rank);
    const int turn = (routing_seed + rank) % 4;
    tokens = turn == 0 ? scenario.max_tokens : static_cast<int>(random() % scenario.max_tokens);
    if (turn == 3) tokens = 0;
    std::vector<int> experts(kExperts);
    std::iota(experts.begin(), experts.end(), 0);
    for (int token = 0; token < tokens; ++token) {
      std::shuffle(experts.begin(), experts.end(), random);
      for (int column = 0; column < kTopk; ++column) ids.push_back(random() % 5 == 0 ? -1 : experts[column]);
    }
    random.seed(random() + row_seed);
    weights.resize(ids.size());
    for (double& weight : weights) weight = static_cast<double>(1 + (random() % 3));
    x.resize(size_t{1} * tokens * scenario.hidden);
    for (double& value : x) value = static_cast<double>(random() % 13) - 6;
    if (scenario.fp8_combine) {
      // Every partial sum is then at most 12 times a power of two, which E4M3 holds.
      std::ranges::fill(weights, 1);
      for (double& value : x) value = value == 0 ? 0 : std::copysign(std::exp2(std::fmod(std::abs(value), 3)), value);
    }
    if (scenario.quantize != Quantize::kNvfp4) return;
    // E2M1 has no 5, and a 6 in each group makes its scale 1.
    for (size_t i = 0; i < x.size(); ++i) x[i] = std::abs(x[i]) == 5 || i % scenario.hidden % 16 == 0 ? 6 : x[i];
  }

  int tokens;
  std::vector<int32_t> ids;
  Values weights;
  Values x;
};

class Trip {
 public:
  Trip(const Group& group, const Scenario& scenario, const Memory& memory, int routing_seed, int row_seed)
      : scenario_(scenario), memory_(memory), rank_(group.rank), hidden_(scenario.hidden) {
    std::tie(first_expert_, end_expert_) = expert_range(kExperts, group.size, group.rank);
    for (int rank = 0; rank < group.size; ++rank) inputs_.emplace_back(scenario, rank, routing_seed, row_seed);
    const Inputs& mine = inputs_[rank_];
    x = upload(scenario.format.encode(mine.x), scenario.format.dtype, {mine.tokens, scenario.hidden});
    ids = upload(std::as_bytes(std::span(mine.ids)), DType::kInt32, {mine.tokens, kTopk});
    weights_ = upload(kFloat32.encode(mine.weights), DType::kFloat32, {mine.tokens, kTopk});
    if (!scenario.late_weights) weights = weights_;
  }

  /// Checks the batch, and gives the experts' output for it.
  [[nodiscard]] Tensor run_experts(const Batch& batch) {
    Values rows = received_rows(batch);
    const bool compact = scenario_.layout == Layout::kCompact;
    Values values(rows.size() / hidden_ * (compact ? kTopk : 1));
    compact ? run_compact(batch, rows, values) : run_by_expert(batch, rows, values);

    combine = {.sum = scenario_.sum, .add_values = scenario_.extras == Extras::kAddedValues};
    if (scenario_.fp8_combine) combine.quantize = Quantize::kFp8;
    if (scenario_.late_weights) combine.topk_weights = weights_;
    std::fill_n(combine.bias.begin(), scenario_.biases, x);
    if (scenario_.extras != Extras::kNone) {
      combine.values = batch.weights;
      if (!batch.weights) combine.values = Tensor::view(nullptr, DType::kFloat32, memory_.device, {std::ssize(values)});
      fill(combine.values, kFloat32.encode(values));
      combine.out_values = weights_;
      fill(combine.out_values, kFloat32.encode(Values(inputs_[rank_].ids.size(), -1)));
    }
    Tensor y = batch.x;
    y.dtype = scenario_.format.dtype;
    if (scenario_.quantize == Quantize::kNvfp4) {
      y.shape[y.dims - 1] *= 2;
      for (int dim = 0; dim < y.dims - 1; ++dim) y.strides[dim] *= 2;
    }
    fill(y, scenario_.format.encode(rows));
    return y;
  }

  void check_combined(const Tensor& out) const {
    const Inputs& mine = inputs_[rank_];
    Values expected = mine.x;
    for (int token = 0; token < mine.tokens; ++token) {
      scale(expected, token, scenario_.biases + weighted_gain(mine, token, 0, kExperts));
    }
    EXPECT_EQ(scenario_.format.decode(download(out)), expected);
    if (scenario_.extras != Extras::kNone) check_values();
  }

  Tensor x;
  Tensor ids;
  Tensor weights;          // For dispatch.
  CombineOptions combine;  // After `run_experts`.

 private:
  /// With scales that are powers of two, every format holds the inputs exactly.
  [[nodiscard]] Values received_rows(const Batch& batch) const {
    const std::vector<std::byte> bytes = download(batch.x);
    if (scenario_.quantize == Quantize::kNone) return scenario_.format.decode(bytes);
    const bool nvfp4 = scenario_.quantize == Quantize::kNvfp4;
    Values rows = nvfp4 ? decode_e2m1(bytes) : kE4m3.decode(bytes);
    const Values scales = received_scales(batch);
    const size_t group = nvfp4 ? 16 : (scenario_.quantize == Quantize::kMxfp8 ? 32 : 128);
    const size_t per_row = batch.scales.shape[batch.scales.dims - 1] * (group == 128 ? 1 : 4);
    for (size_t i = 0; i < rows.size(); ++i) rows[i] *= scales.at((i / hidden_ * per_row) + (i % hidden_ / group));
    return rows;
  }

  [[nodiscard]] Values received_scales(const Batch& batch) const {
    const std::vector<std::byte> bytes = download(batch.scales);
    if (scenario_.quantize == Quantize::kFp8) return kFloat32.decode(bytes);
    if (scenario_.quantize == Quantize::kNvfp4) return kE4m3.decode(bytes);
    Values scales;
    for (const std::byte exponent : bytes) scales.push_back(std::ldexp(1, static_cast<int>(exponent) - 127));
    return scales;
  }

  void check_values() const {
    const Inputs& mine = inputs_[rank_];
    Values expected(mine.ids.size());
    for (int rank = 0; rank < std::ssize(inputs_); ++rank) {
      const auto [first, end] = expert_range(kExperts, static_cast<int>(inputs_.size()), rank);
      for (int choice = 0; choice < std::ssize(mine.ids); ++choice) {
        const bool counts = combine.add_values ? weighted_gain(mine, choice / kTopk, first, end) > 0
                                               : mine.ids[choice] >= first && mine.ids[choice] < end;
        if (counts) expected[choice] += value_for(rank, choice / kTopk, choice % kTopk);
      }
    }
    EXPECT_EQ(kFloat32.decode(download(combine.out_values)), expected);
  }

  // Within an expert, rows are in the order of their ranks and tokens.
  void run_by_expert(const Batch& batch, Values& rows, Values& values) const {
    const std::vector<int32_t> offsets = download<int32_t>(batch.routing->offsets);
    const std::vector<int32_t> counts = download<int32_t>(batch.routing->counts);
    const Values row_weights = weights ? kFloat32.decode(download(batch.weights)) : Values{};
    for (int expert = first_expert_; expert < end_expert_; ++expert) {
      const int first = offsets.at(expert - first_expert_);
      EXPECT_EQ(first % scenario_.alignment, 0);
      int row = first;
      for (const Inputs& source : inputs_) {
        for (int choice = 0; choice < std::ssize(source.ids); ++choice) {
          if (source.ids[choice] != expert) continue;
          ASSERT_EQ(row_of(rows, row), row_of(source.x, choice / kTopk)) << "row " << row;
          ASSERT_TRUE(!weights || row_weights.at(row) == source.weights[choice]) << "row " << row;
          values.at(row) = value_for(rank_, choice / kTopk, choice % kTopk);
          scale(rows, row++, gain(expert));
        }
      }
      EXPECT_EQ(counts.at(expert - first_expert_), row - first) << "expert " << expert;
    }
  }

  void run_compact(const Batch& batch, Values& rows, Values& values) const {
    const std::vector<int32_t> local_ids = download<int32_t>(batch.ids);
    std::vector<int32_t> source_ends;
    int row = 0;
    for (const Inputs& source : inputs_) {
      for (int token = 0; token < source.tokens; ++token) {
        const double total = weighted_gain(source, token, first_expert_, end_expert_);
        if (total == 0) continue;
        ASSERT_EQ(row_of(rows, row), row_of(source.x, token)) << "row " << row;
        for (int column = 0; column < kTopk; ++column) {
          const int id = source.ids[(token * kTopk) + column];
          const bool local = id >= first_expert_ && id < end_expert_;
          ASSERT_EQ(local_ids.at((row * kTopk) + column), local ? id - first_expert_ : -1) << "row " << row;
          values.at((row * kTopk) + column) = value_for(rank_, token, column);
        }
        scale(rows, row++, total);
      }
      source_ends.push_back(row);
    }
    EXPECT_EQ(download<int32_t>(batch.routing->source_ends), source_ends);
  }

  static double weighted_gain(const Inputs& source, int token, int first_expert, int end_expert) {
    double total = 0;
    for (int choice = token * kTopk; choice < (token + 1) * kTopk; ++choice) {
      const int id = source.ids[choice];
      if (id >= first_expert && id < end_expert) total += source.weights[choice] * gain(id);
    }
    return total;
  }

  [[nodiscard]] Values row_of(const Values& rows, size_t row) const {
    return {&rows.at(row * hidden_), &rows.at(((row + 1) * hidden_) - 1) + 1};
  }

  void scale(Values& rows, size_t row, double factor) const {
    for (double& value : std::span(rows).subspan(row * hidden_, hidden_)) value *= factor;
  }

  void fill(Tensor& tensor, std::span<const std::byte> contents) const {
    tensor.owner = memory_.allocate(contents.size());
    tensor.data = tensor.owner.get();
    memory_.copy(tensor.data, contents.data(), contents.size());
  }

  [[nodiscard]] Tensor upload(std::span<const std::byte> contents, DType dtype,
                              std::initializer_list<int64_t> shape) const {
    Tensor tensor = Tensor::view(nullptr, dtype, memory_.device, shape);
    fill(tensor, contents);
    return tensor;
  }

  template <class Element = std::byte>
  [[nodiscard]] std::vector<Element> download(const Tensor& tensor) const {
    std::vector<Element> contents(tensor.extent_bytes() / sizeof(Element));
    memory_.copy(contents.data(), tensor.data, tensor.extent_bytes());
    return contents;
  }

  const Scenario& scenario_;
  const Memory& memory_;
  int rank_;
  size_t hidden_;
  int first_expert_ = 0;
  int end_expert_ = 0;
  std::vector<Inputs> inputs_;
  Tensor weights_;
};

/// With the smallest window. The largest batches then go round its ring several times, and the smallest still fit.
Scenario streamed(Scenario scenario) {
  scenario.name += "Streamed";
  scenario.max_tokens = 110;
  scenario.hidden = scenario.quantize == Quantize::kNone ? 512 : 1024;
  scenario.window_bytes = 1 << 18;
  return scenario;
}

}  // namespace

std::vector<Scenario> scenarios() {
  std::vector<Scenario> all;
  const std::array<std::pair<std::string, Layout>, 3> layouts{
      {{"Grouped", Layout::kGrouped}, {"Slabs", Layout::kSlabs}, {"Compact", Layout::kCompact}}};
  for (const auto& [name, layout] : layouts) {
    all.push_back({.name = name + "Exact", .layout = layout});
    all.push_back({.name = name + "Static", .layout = layout, .exact = false});
    all.push_back({.name = name + "SplitExact", .layout = layout, .split = true});
    all.push_back({.name = name + "SplitStatic", .layout = layout, .exact = false, .split = true});
    all.push_back(streamed({.name = name, .layout = layout}));
  }
  all.push_back(streamed({.name = "Split", .split = true}));
  all.push_back({.name = "AlignedOneThread", .alignment = 16, .format = kFloat32, .sms = 1});
  all.push_back({.name = "OddWidthFourThreads", .format = kFloat16, .hidden = 37, .sms = 4});
  all.push_back({.name = "SumByColumn", .sum = Sum::kByColumn});
  all.push_back({.name = "RowsOfSeveralPieces", .max_tokens = 6, .hidden = 4000});
  all.push_back(
      {.name = "FewerTokensThanThreads", .extras = Extras::kValues, .max_tokens = 2, .hidden = 1100, .sms = 4});
  all.push_back({.name = "WideFp8", .quantize = Quantize::kFp8, .max_tokens = 6, .hidden = 1200});
  all.push_back({.name = "WideMxfp8", .exact = false, .quantize = Quantize::kMxfp8, .max_tokens = 6, .hidden = 1200});
  all.push_back({.name = "WideNvfp4", .exact = false, .quantize = Quantize::kNvfp4, .max_tokens = 6, .hidden = 2200});
  all.push_back({.name = "WideFp8Combine", .fp8_combine = true, .biases = 1, .max_tokens = 6, .hidden = 2200});
  all.push_back(streamed({.name = "Fp8Combine", .fp8_combine = true, .extras = Extras::kValues}));
  all.push_back(streamed({.name = "Fp8AtHome", .sum = Sum::kAtHome, .fp8_combine = true}));
  all.push_back(streamed({.name = "Nvfp4", .quantize = Quantize::kNvfp4}));
  for (const Scenario& scenario : std::initializer_list<Scenario>{
           {.name = "SumAtHome", .sum = Sum::kAtHome},
           {.name = "Fp8", .quantize = Quantize::kFp8},
           {.name = "LateWeights", .late_weights = true},
           {.name = "SplitLateWeights", .split = true, .late_weights = true},
           {.name = "ValuesAndBiases", .extras = Extras::kValues, .biases = 2},
           {.name = "ValuesAtHome", .sum = Sum::kAtHome, .extras = Extras::kValues, .biases = 1},
           {.name = "LateWeightsAtHome", .sum = Sum::kAtHome, .late_weights = true},
           {.name = "CompactValues", .layout = Layout::kCompact, .extras = Extras::kValues},
           {.name = "AddedValues", .layout = Layout::kCompact, .extras = Extras::kAddedValues}}) {
    all.push_back(scenario);
    all.push_back(streamed(scenario));
  }
  return all;
}

void run_round_trips(const Group& group, const Scenario& scenario, const Memory& memory) {
  SCOPED_TRACE(scenario.name);
  Exchange exchange(group, {.experts = kExperts,
                            .topk = kTopk,
                            .max_tokens = scenario.exact ? 0 : scenario.max_tokens,
                            .device = memory.device,
                            .sms = scenario.sms,
                            .window_bytes = scenario.window_bytes,
                            .mode = scenario.mode,
                            .carry_on = scenario.carry_on});
  const DispatchOptions replay{
      .quantize = scenario.quantize,
      .scale_format = scenario.quantize == Quantize::kFp8 ? ScaleFormat::kPowerOfTwo : ScaleFormat::kFloat};
  DispatchOptions dispatch = replay;
  dispatch.layout = scenario.layout;
  dispatch.alignment = scenario.alignment;
  const auto come_home = [&](Trip& trip, const Batch& batch) {
    const Tensor y = trip.run_experts(batch);
    trip.check_combined(exchange.combine(y, batch, trip.combine));
  };

  for (const int seed : scenario.seeds) {
    Trip a(group, scenario, memory, seed, 0);
    Trip b(group, scenario, memory, seed + 1, 0);
    Batch batch_a;
    if (scenario.split) {
      auto sent_a = exchange.send_dispatch(a.x, a.ids, a.weights, dispatch);
      auto sent_b = exchange.send_dispatch(b.x, b.ids, b.weights, dispatch);
      batch_a = sent_a.receive();
      const Tensor y_a = a.run_experts(batch_a);
      auto returned_a = exchange.send_combine(y_a, batch_a, a.combine);
      const Tensor y_b = b.run_experts(sent_b.receive());
      auto returned_b = exchange.send_combine(y_b, sent_b.result(), b.combine);
      a.check_combined(returned_a.receive());
      b.check_combined(returned_b.receive());
    } else {
      batch_a = exchange.dispatch(a.x, a.ids, a.weights, dispatch);
      const Batch batch_b = exchange.dispatch(b.x, b.ids, b.weights, dispatch);
      come_home(b, batch_b);
      come_home(a, batch_a);
    }

    Trip again(group, scenario, memory, seed, 1);
    come_home(again, exchange.dispatch(again.x, batch_a.routing, again.weights, replay));
    exchange.barrier();
  }
  exchange.synchronize();
}

void run_overlapping_dispatches(const Group& group, Mode mode, bool carry_on) {
  const Scenario scenario;
  const Memory memory;
  Exchange exchange(group, {.experts = kExperts,
                            .max_tokens = scenario.max_tokens,
                            .window_bytes = 1 << 20,
                            .mode = mode,
                            .carry_on = carry_on});
  const auto send = [&](const Trip& trip) { return exchange.send_dispatch(trip.x, trip.ids, trip.weights); };
  Trip a(group, scenario, memory, 1, 0);
  Trip b(group, scenario, memory, 2, 0);
  Trip c(group, scenario, memory, 5, 0);
  auto sent_a = send(a);
  auto sent_b = send(b);
  sent_a.receive();
  auto sent_c = send(c);
  std::ignore = a.run_experts(sent_a.result());
  std::ignore = b.run_experts(sent_b.receive());
  std::ignore = c.run_experts(sent_c.receive());
  exchange.synchronize();
}

}  // namespace expertway::test
