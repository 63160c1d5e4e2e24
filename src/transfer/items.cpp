#include "transfer/items.hpp"

#include <algorithm>
#include <array>

#include "core/argument.hpp"

namespace expertway {

int64_t Items::admit(std::string_view name, size_t index, const Tensor& tensor) {
  Argument(fmt::format("{}[{}]", name, index), tensor, mesh_.device()).contiguous();
  if (std::ranges::count(dtypes_, tensor.dtype) == 0) dtypes_.push_back(tensor.dtype);
  return tensor.extent_bytes();
}

Span Items::admit_stored(std::string_view name, size_t index, const Tensor& tensor) {
  const int64_t bytes = admit(name, index, tensor);
  if (bytes == 0) return {0, 0};
  const auto first = bits_as<int64_t>(tensor.data) - bits_as<int64_t>(storage_.data);
  require(first >= 0 && first <= storage_.shape[0] - bytes,
          "{}[{}] is not in the storage: its {} bytes are at {}, and the storage's {} at {}. Allocate it there", name,
          index, bytes, tensor.data, storage_.shape[0], storage_.data);
  return {first, bytes};
}

DType Items::summed_type() const {
  if (dtypes_.empty()) return DType::kFloat32;
  require(dtypes_.size() == 1, "the tensors have dtypes {} and {}; expected one", name_of(dtypes_.front()),
          name_of(dtypes_.back()));
  constexpr std::array kSummed{DType::kFloat32, DType::kBFloat16, DType::kFloat16};
  require(std::ranges::count(kSummed, dtypes_[0]) > 0,
          "the tensors have dtype {}; expected float32, bfloat16 or float16", name_of(dtypes_[0]));
  return dtypes_[0];
}

void Items::add(const Item& item, int64_t own_bytes) {
  for (const int64_t value : {item.stored.first, item.stored.bytes}) digest_ = Purpose::mix(digest_, value);
  bytes_ += item.stored.bytes;
  items_.push_back(item);
  own_bytes_.push_back(own_bytes);
}

void Items::require_apart(bool writes_own) const {
  struct Extent {
    uintptr_t first;
    uintptr_t end;
    bool written;
    size_t index;
  };
  std::vector<Extent> extents;
  const auto list = [&](const std::byte* data, int64_t bytes, bool written, size_t index) {
    if (bytes > 0) extents.push_back({bits_as<uintptr_t>(data), bits_as<uintptr_t>(data) + bytes, written, index});
  };
  for (size_t index = 0; index < items_.size(); ++index) {
    list(storage_.as<std::byte>() + items_[index].stored.first, items_[index].stored.bytes, true, index);
    list(items_[index].own, own_bytes_[index], writes_own, index);
  }
  std::ranges::sort(extents, {}, &Extent::first);
  Extent furthest{};
  Extent furthest_written{};
  for (const Extent& extent : extents) {
    const Extent& before = extent.written ? furthest : furthest_written;
    require(extent.first >= before.end, "the tensors at positions {} and {} of the batch share memory", before.index,
            extent.index);
    if (extent.end > furthest.end) furthest = extent;
    if (extent.written) furthest_written = extent;
  }
}

void Items::launch(Crossed<TransferCall>& call, Stream stream) const {
  std::span<const Item> left = items_;
  // An empty batch is launched too, so that a rank that has another finds out.
  for (bool first = true; first || !left.empty(); first = false) {
    const std::span<const Item> some = left.first(std::min<size_t>(left.size(), TransferCall::kMostItems));
    std::ranges::copy(some, &call.items[0]);
    call.item_count = static_cast<int>(some.size());
    call.aligned = std::ranges::all_of(some, is_aligned);
    mesh_.launch(call, stream);
    left = left.subspan(some.size());
  }
}

bool is_aligned(const Item& item) {
  const auto sizes = bits_as<uint64_t>(item.stored.first) | bits_as<uint64_t>(item.stored.bytes);
  return (sizes | bits_as<uint64_t>(item.shard_bytes) | bits_as<uintptr_t>(item.own)) % 16 == 0;
}

}  // namespace expertway
