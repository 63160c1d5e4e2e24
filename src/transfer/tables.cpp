#include "expertway/tables.hpp"

#include <numeric>

#include "core/argument.hpp"
#include "core/trace.hpp"
#include "transfer/mesh.hpp"

namespace expertway {
namespace {

constexpr int64_t kMostRoundIndices = 1024;
/// A row that is looked up costs about as much as a copy of this many bytes, however short it is.
constexpr int64_t kLeastRowCost = 1024;

int64_t entry_bytes(const TablesConfig& config) {
  return round_up<int64_t>(round_up<int64_t>(config.row_bytes, 4) + int64_t{4} * config.scale_words, 16);
}

MeshNeeds needs_of(const TablesConfig& config) {
  require(config.row_bytes >= 1 && config.row_bytes <= kMaxRowBytes, "a row has {} bytes; expected 1 to {}",
          config.row_bytes, kMaxRowBytes);
  require(config.scale_words >= 0 && config.scale_words <= kMaxRowBytes / 8, "a row has {} scales; expected 0 to {}",
          config.scale_words, kMaxRowBytes / 8);
  require(!config.entries.empty(), "there are no tables; expected the entries of at least one");
  int64_t entries = 0;
  uint32_t digest = 0;
  for (const int64_t count : config.entries) {
    const int64_t most = kMaxStorageBytes / entry_bytes(config) - entries;
    require(count >= 1 && count <= most, "a table has {} entries per rank; expected 1 to {}", count, most);
    entries += count;
    digest = Purpose::mix(digest, count);
  }
  return {.task = Task::kLookUp,
          .settings = {{"the bytes of a row", config.row_bytes},
                       {"the scales of a row", config.scale_words},
                       {"the number of tables", std::ssize(config.entries)},
                       {"the entries of all tables", entries},
                       {"the entries of each table, in a digest", digest},
                       {"on_host", config.on_host ? 1 : 0}},
          .storage_bytes = entries * entry_bytes(config),
          .storage_on_host = config.on_host,
          .least_slot_bytes = entry_bytes(config)};
}

}  // namespace

Tables::Tables(const Group& group, const PeerConfig& config, const TablesConfig& tables)
    : Peers(std::make_shared<Mesh>(group, config, [&] { return needs_of(tables); })), config_(tables) {}

int64_t Tables::offset_of(int table) const {
  require(table >= 0 && table < std::ssize(config_.entries), "table is {}; expected 0 to {}", table,
          config_.entries.size() - 1);
  return std::reduce(config_.entries.begin(), config_.entries.begin() + table) * entry_bytes(config_);
}

Tensor Tables::rows(int table) const {
  Tensor rows = mesh().storage();
  rows.data = rows.as<std::byte>() + offset_of(table);
  rows.dims = 2;
  rows.shape = {config_.entries[table], config_.row_bytes};
  rows.strides = {entry_bytes(config_), 1};
  return rows;
}

Tensor Tables::scales(int table) const {
  Tensor scales = rows(table);
  scales.data = scales.as<std::byte>() + round_up<int64_t>(config_.row_bytes, 4);
  scales.dtype = DType::kInt32;
  scales.shape[1] = config_.scale_words;
  scales.strides[0] /= 4;
  return scales;
}

void Tables::barrier(Stream stream) { mesh().barrier(stream); }

void Tables::look_up(int table, const Tensor& indices, const Tensor& out, const Tensor& out_scales, Stream stream) {
  const TraceRange range("look_up");
  const int64_t offset = offset_of(table);
  Argument("indices", indices, mesh().device())
      .dtype({DType::kInt64, DType::kInt32})
      .shape("[tokens, columns]", {Argument::kAny, Argument::kAny})
      .contiguous();
  const auto [tokens, columns, unused] = indices.shape;
  const int64_t count = indices.extent_bytes() / size_of(indices.dtype);
  require(count <= kMaxTokens, "indices has {} elements; the limit is {}", count, kMaxTokens);
  Argument("out", out, mesh().device()).contiguous();
  require(out.extent_bytes() == count * config_.row_bytes, "out has {} bytes; expected {} rows of {}",
          out.extent_bytes(), count, config_.row_bytes);
  if (out_scales) {
    Argument("out_scales", out_scales, mesh().device())
        .dtype({DType::kFloat32, DType::kInt32, DType::kUInt32})
        .shape("[tokens, columns * scales]", {tokens, columns * config_.scale_words})
        .writable();
  }

  const auto lock = mesh().engine().lock();
  Crossed<TransferCall> call = mesh().prepare(CallKind::kLookUp, count * std::max(config_.row_bytes, kLeastRowCost));
  call.purpose = {CallKind::kLookUp, static_cast<uint32_t>(table), 0};
  // Each channel answers the same channel of its guests, whatever they have.
  if (mesh().crosses()) call.geometry.channels = Divisor::of(sms());
  const auto address = bits_as<uintptr_t>(out.data) | static_cast<uintptr_t>(config_.row_bytes);
  LookUp& look_up = call.look_up;
  look_up.shards = mesh().storages().base + offset;
  look_up.stride = static_cast<int64_t>(mesh().storages().stride);
  look_up.entries = config_.entries[table];
  look_up.entry_bytes = static_cast<int>(entry_bytes(config_));
  look_up.row_bytes = static_cast<int>(config_.row_bytes);
  look_up.unit_bytes = address % 16 == 0 ? 16 : (address % 4 == 0 ? 4 : 1);
  look_up.scale_words = out_scales ? config_.scale_words : 0;
  look_up.indices = {indices.data, indices.dtype == DType::kInt64, {}};
  look_up.count = static_cast<int>(count);
  look_up.columns = static_cast<int>(std::min(columns, count));
  look_up.round = static_cast<int>(std::min(call.step_bytes / look_up.entry_bytes, kMostRoundIndices));
  look_up.out = out.as<std::byte>();
  look_up.out_scales = out_scales.as<uint32_t>();
  std::copy_n(out_scales.strides.begin(), 2, &look_up.scale_strides[0]);
  call.reserve(look_up.found, look_up.round);
  call.reserve(look_up.served, look_up.round);
  call.reserve(look_up.totals, size() + 1);
  mesh().launch(call, stream);
}

}  // namespace expertway
