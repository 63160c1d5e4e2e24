#include "transfers.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "closable.hpp"
#include "expertway/collectives.hpp"
#include "expertway/pipeline.hpp"
#include "expertway/replicas.hpp"
#include "expertway/tables.hpp"
#include "group.hpp"

namespace expertway::python {
namespace {

using nb::literals::operator""_a;

/// `peers` is the rank, the size, the all-gather, the device, the SMs and the timeout.
template <class Native, class Own>
void construct(Closable<Native>* self, std::string_view noun, const nb::tuple& peers, const Own& own) {
  const PeerConfig config{nb::cast<Device>(peers[3]), nb::cast<int>(peers[4]), nb::cast<double>(peers[5]),
                          run_signal_handlers};
  new (self) Closable<Native>(noun, config.device, group_of(nb::cast<int>(peers[0]), nb::cast<int>(peers[1]), peers[2]),
                              config, own);
}

/// For torch to take over through DLPack. It keeps the memory alive.
nb::object exported(const Tensor& tensor) {
  using Owner = std::shared_ptr<void>;
  // NOLINTBEGIN(*-owning-memory): the capsule owns it.
  const nb::capsule owner(new Owner(tensor.owner), [](void* kept) noexcept { delete static_cast<Owner*>(kept); });
  // NOLINTEND(*-owning-memory)
  std::array<size_t, Tensor::kMaxDims> shape{};
  std::ranges::copy(tensor.shape, shape.begin());
  const bool on_cpu = tensor.device == kCpu;
  return nb::ndarray<nb::pytorch>(tensor.data, tensor.dims, shape.data(), owner, tensor.strides.data(),
                                  tensor.dtype == DType::kInt32 ? nb::dtype<int32_t>() : nb::dtype<uint8_t>(),
                                  on_cpu ? nb::device::cpu::value : nb::device::cuda::value, on_cpu ? 0 : tensor.device)
      .cast();
}

std::vector<Tensor> batch_from_python(nb::handle tensors, std::string_view name, Flatten flatten) {
  std::vector<Tensor> batch;
  for (const nb::handle tensor : tensors) batch.push_back(flat_from_python(tensor, name, flatten));
  return batch;
}

template <class Native>
nb::class_<Closable<Native>> bind_peers(nb::module_& module, const char* name) {
  using Self = Closable<Native>;
  return nb::class_<Self>(module, name)
      .def("resources",
           [](Self& self) {
             const Native native = self.use([](Native& open) { return open; });
             return nb::make_tuple(native.rank(), native.size(), native.sms(), native.nodes());
           })
      .def("check", [](Self& self) { self.use([](Native& native) { native.check(); }); })
      .def("synchronize", [](Self& self) { self.on_stream(&Native::synchronize); })
      .def("close", &Self::close);
}

template <class Native>
nb::object storage(Closable<Native>& self) {
  return exported(self.use([](Native& native) { return native.storage(); }));
}

void bind_pipeline(nb::module_& module) {
  using Self = Closable<Pipeline>;
  const auto pass = [](auto method, const char* name) {
    return [method, name](Self& self, nb::handle tensor, int peer) {
      self.on_stream(method, flat_from_python(tensor, name, Flatten::kAll), peer);
    };
  };
  bind_peers<Pipeline>(module, "Pipeline")
      .def(
          "__init__",
          [](Self* self, const nb::tuple& peers, int64_t max_bytes, int in_flight,
             const std::optional<std::vector<int>>& linked) {
            construct(self, "pipeline", peers, PipelineConfig{max_bytes, in_flight, linked});
          },
          "peers"_a, "max_bytes"_a, "in_flight"_a, "linked"_a.none())
      .def("send", pass(&Pipeline::send, "tensor"), "tensor"_a.none(), "peer"_a)
      .def("receive", pass(&Pipeline::receive, "out"), "out"_a.none(), "peer"_a);
}

void bind_tables(nb::module_& module) {
  using Self = Closable<Tables>;
  const auto part = [](Tensor (Tables::*method)(int) const) {
    return [method](Self& self, int table) {
      return exported(self.use([&](Tables& tables) { return (tables.*method)(table); }));
    };
  };
  bind_peers<Tables>(module, "Tables")
      .def("__init__",
           [](Self* self, const nb::tuple& peers, const std::vector<int64_t>& entries, int64_t row_bytes,
              int scale_words, bool on_host) {
             construct(self, "set of tables", peers, TablesConfig{entries, row_bytes, scale_words, on_host});
           })
      .def("rows", part(&Tables::rows))
      .def("scales", part(&Tables::scales))
      .def("barrier", [](Self& self) { self.on_stream(&Tables::barrier); })
      .def(
          "look_up",
          [](Self& self, int table, nb::handle indices, nb::handle out, nb::handle out_scales) {
            self.on_stream(&Tables::look_up, table, from_python(indices, "indices", Strides::kContiguous),
                           flat_from_python(out, "out", Flatten::kAll),
                           from_python(out_scales, "out_scales", Strides::kKeep));
          },
          "table"_a, "indices"_a, "out"_a, "out_scales"_a.none());
}

void bind_collectives(nb::module_& module) {
  using Self = Closable<Collectives>;
  const auto reduce = [](auto method) {
    return [method](Self& self, nb::handle tensors, float scale) {
      self.on_stream(method, batch_from_python(tensors, "a tensor", Flatten::kAll), scale);
    };
  };
  bind_peers<Collectives>(module, "Collectives")
      .def("__init__", [](Self* self, const nb::tuple& peers,
                          int64_t bytes) { construct(self, "set of collectives", peers, bytes); })
      .def("storage", storage<Collectives>)
      .def("barrier", [](Self& self) { self.on_stream(&Collectives::barrier); })
      .def("all_gather",
           [](Self& self, nb::handle tensors, nb::handle sources) {
             self.on_stream(&Collectives::all_gather, batch_from_python(tensors, "a tensor", Flatten::kAll),
                            batch_from_python(sources, "a source", Flatten::kAll));
           })
      .def("reduce_scatter", reduce(&Collectives::reduce_scatter))
      .def("all_reduce", reduce(&Collectives::all_reduce));
}

void bind_replicas(nb::module_& module) {
  using Self = Closable<Replicas>;
  const auto transfer = [](auto method) {
    return [method](Self& self, nb::handle replicas, nb::handle originals, nb::handle mapping, int experts) {
      self.on_stream(method, batch_from_python(replicas, "a replica", Flatten::kRows),
                     batch_from_python(originals, "an original", Flatten::kRows),
                     from_python(mapping, "mapping", Strides::kContiguous), experts);
    };
  };
  bind_peers<Replicas>(module, "Replicas")
      .def("__init__",
           [](Self* self, const nb::tuple& peers, int64_t bytes, bool within_node) {
             construct(self, "set of replicas", peers, ReplicasConfig{bytes, within_node});
           })
      .def("storage", storage<Replicas>)
      .def("copy_weights", transfer(&Replicas::copy_weights))
      .def("add_gradients", transfer(&Replicas::add_gradients));
}

}  // namespace

void bind_transfers(nb::module_& module) {
  bind_pipeline(module);
  bind_tables(module);
  bind_collectives(module);
  bind_replicas(module);
}

}  // namespace expertway::python
