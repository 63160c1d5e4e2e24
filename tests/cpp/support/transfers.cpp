#include "transfers.hpp"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "expertway/collectives.hpp"
#include "expertway/pipeline.hpp"
#include "expertway/replicas.hpp"
#include "expertway/tables.hpp"
#include "ranks.hpp"

namespace expertway::test {
namespace {

using Floats = std::vector<float>;

/// Small whole numbers, whose sums are exact in any order.
Floats numbers(int64_t count, int64_t seed, int rank) {
  std::minstd_rand random(1 + (seed * kMaxRanks) + rank);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random() % 4096);
  return values;
}

Floats part_of(const Floats& values, int64_t index, int64_t length) {
  return {values.begin() + (index * length), values.begin() + ((index + 1) * length)};
}

class Trial {
 public:
  Trial(const Group& group, const Memory& memory)
      : group_(group), memory_(memory), config_{.device = memory.device, .sms = 3, .timeout_seconds = 120} {}

  void pass_around() const {
    constexpr int64_t kMost = 300'000;
    constexpr int kInFlight = 2;
    Pipeline pipeline(group_, config_, {.max_bytes = 4 * kMost, .in_flight = kInFlight});
    const std::array<int64_t, 7> lengths{4, kMost, 0, 1001, 70'000, 4, 33};
    const int before = (group_.rank + group_.size - 1) % group_.size;
    for (int turn = 0; turn < std::ssize(lengths) + kInFlight - 1; ++turn) {
      if (turn < std::ssize(lengths)) {
        pipeline.send(upload(numbers(lengths[turn], turn, group_.rank)), (group_.rank + 1) % group_.size);
      }
      const int oldest = turn - kInFlight + 1;
      if (oldest < 0) continue;
      const Tensor out = upload(Floats(lengths[oldest]));
      pipeline.receive(out, before);
      EXPECT_TRUE(download(out) == numbers(lengths[oldest], oldest, before)) << "tensor " << oldest;
    }
    finish(pipeline);
  }

  void gather_and_reduce() const {
    Collectives collectives(group_, config_, int64_t{1 << 20} * group_.size);
    for (int seed = 0; const std::vector<int64_t>& slices : {std::vector<int64_t>{4}, {1, 257, 0, 12}, {70'000}}) {
      std::vector<Tensor> tensors;
      std::vector<Tensor> sources;
      for (int64_t offset = 0; const int64_t slice : slices) {
        tensors.push_back(stored(collectives.storage(), offset, 1, slice * group_.size));
        sources.push_back(upload(numbers(slice, seed, group_.rank)));
        offset += slice * group_.size;
      }
      collectives.all_gather(tensors, sources);
      for (size_t index = 0; index < slices.size(); ++index) {
        const Floats found = download(tensors[index]);
        for (int rank = 0; rank < group_.size; ++rank) {
          EXPECT_TRUE(part_of(found, rank, slices[index]) == numbers(slices[index], seed, rank)) << "all_gather";
        }
      }
      check_sums(collectives, tensors, ++seed, true);
      check_sums(collectives, tensors, ++seed, false);
    }
    collectives.barrier();
    finish(collectives);
  }

  void look_up(int64_t hidden) const {
    constexpr int64_t kEntries = 50;
    Tables tables(group_, config_, {.entries = {3, kEntries}, .row_bytes = 4 * hidden, .scale_words = 1});
    const auto entry = [&](int64_t index) { return numbers(hidden + 1, index, 0); };
    const Tensor rows = tables.rows(1);
    for (int64_t local = 0; local < kEntries; ++local) {
      const Floats values = entry((group_.rank * kEntries) + local);
      memory_.copy(rows.as<std::byte>() + (local * rows.strides[0]), values.data(), 4 * values.size());
    }
    tables.barrier();
    std::minstd_rand random(1 + group_.rank);
    for (int turn = 0; turn < 3; ++turn) {
      // One rank in turn has more than a round.
      const int64_t count = turn == group_.rank ? 3500 : int64_t{9} * ((turn + group_.rank) % 2);
      std::vector<int32_t> indices(count);
      Floats expected_rows;
      Floats expected_scales;
      for (int32_t& index : indices) {
        index = static_cast<int32_t>(random() % (kEntries * group_.size));
        const Floats values = entry(index);
        expected_rows.insert(expected_rows.end(), values.begin(), values.end() - 1);
        expected_scales.push_back(values.back());
      }
      const Tensor out = upload(Floats(count * hidden));
      const Tensor out_scales = upload(Floats(count), count);
      tables.look_up(1, upload(indices, count), out, out_scales);
      EXPECT_TRUE(download(out) == expected_rows) << "turn " << turn;
      EXPECT_TRUE(download(out_scales) == expected_scales) << "turn " << turn;
    }
    finish(tables);
  }

  void replicate(int64_t length) const {
    constexpr int kSlots = 3;
    constexpr int kLocal = 2;
    Replicas replicas(group_, config_, {.storage_bytes = 4 * length * kSlots});
    const Tensor slots = stored(replicas.storage(), 0, kSlots, length);
    std::minstd_rand random(length);
    for (int seed = 0; seed < 4; seed += 2) {
      std::vector<int32_t> mapping(size_t{kSlots} * group_.size);
      for (int32_t& expert : mapping) expert = static_cast<int32_t>(random() % ((kLocal * group_.size) + 1)) - 1;
      const Tensor on_device = upload(mapping, group_.size);
      Floats own = numbers(kLocal * length, seed, group_.rank);
      const Tensor originals = upload(own, kLocal);
      replicas.copy_weights({&slots, 1}, {&originals, 1}, on_device);
      const Floats copies = download(slots);
      for (int slot = 0; slot < kSlots; ++slot) {
        const int expert = mapping[(group_.rank * kSlots) + slot];
        if (expert < 0) continue;
        const Floats expected = part_of(numbers(kLocal * length, seed, expert / kLocal), expert % kLocal, length);
        EXPECT_TRUE(part_of(copies, slot, length) == expected) << "slot " << slot;
      }

      fill(slots, numbers(kSlots * length, seed + 1, group_.rank));
      replicas.add_gradients({&slots, 1}, {&originals, 1}, on_device);
      for (int place = 0; place < std::ssize(mapping); ++place) {
        if (mapping[place] < 0 || mapping[place] / kLocal != group_.rank) continue;
        const Floats gradient = part_of(numbers(kSlots * length, seed + 1, place / kSlots), place % kSlots, length);
        for (int64_t index = 0; index < length; ++index)
          own[(mapping[place] % kLocal * length) + index] += gradient[index];
      }
      EXPECT_TRUE(download(originals) == own) << "add_gradients";
    }
    finish(replicas);
  }

 private:
  void check_sums(Collectives& collectives, const std::vector<Tensor>& tensors, int seed, bool scatters) const {
    for (const Tensor& tensor : tensors) fill(tensor, numbers(tensor.shape[1], seed, group_.rank));
    scatters ? collectives.reduce_scatter(tensors, 2) : collectives.all_reduce(tensors, 2);
    for (const Tensor& tensor : tensors) {
      const int64_t length = tensor.shape[1];
      Floats expected(length);
      for (int rank = 0; rank < group_.size; ++rank) {
        const Floats terms = numbers(length, seed, rank);
        for (int64_t index = 0; index < length; ++index) {
          const bool summed = !scatters || index / (length / group_.size) == group_.rank;
          if (summed || rank == group_.rank) expected[index] += (summed ? 2.0F : 1.0F) * terms[index];
        }
      }
      EXPECT_TRUE(download(tensor) == expected) << (scatters ? "reduce_scatter" : "all_reduce");
    }
  }

  void finish(Peers& peers) const {
    peers.synchronize();
    meet(group_);
  }

  [[nodiscard]] Tensor stored(const Tensor& storage, int64_t first, int64_t rows, int64_t columns) const {
    return Tensor::view(storage.as<float>() + first, DType::kFloat32, memory_.device, {rows, columns});
  }

  template <class T>
  void fill(const Tensor& tensor, const std::vector<T>& values) const {
    memory_.copy(tensor.data, values.data(), values.size() * sizeof(T));
  }

  template <class T>
  [[nodiscard]] Tensor upload(const std::vector<T>& values, int64_t rows = 1) const {
    const std::shared_ptr<void> owner = memory_.allocate(values.size() * sizeof(T));
    Tensor tensor = Tensor::view(owner.get(), std::is_same_v<T, float> ? DType::kFloat32 : DType::kInt32,
                                 memory_.device, {rows, rows == 0 ? 1 : std::ssize(values) / rows});
    tensor.owner = owner;
    fill(tensor, values);
    return tensor;
  }

  [[nodiscard]] Floats download(const Tensor& tensor) const {
    Floats values(tensor.shape[0] * tensor.shape[1]);
    memory_.copy(values.data(), tensor.data, values.size() * sizeof(float));
    return values;
  }

  const Group& group_;
  const Memory& memory_;
  PeerConfig config_;
};

}  // namespace

void run_transfers(const Group& group, const Memory& memory) {
  const Trial trial(group, memory);
  if (group.size > 1) trial.pass_around();
  trial.gather_and_reduce();
  trial.look_up(8);
  trial.look_up(3);
  trial.replicate(37);
  trial.replicate(30'000);
}

}  // namespace expertway::test
