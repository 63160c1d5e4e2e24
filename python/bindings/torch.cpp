#include "torch.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "core/require.hpp"

namespace expertway::python {
namespace {

/// Looked up once, because a decode call has only microseconds for all its arguments. Never freed.
struct Torch {
  nb::module_ module = nb::module_::import_("torch");
  nb::object tensor_type = module.attr("Tensor");
  nb::object empty_strided = module.attr("empty_strided");
  nb::object raw_stream = nb::getattr(module.attr("_C"), "_cuda_getCurrentRawStream", nb::none());
  nb::object allocation_keywords = nb::make_tuple(interned("dtype"), interned("device"));
  nb::object dtype = interned("dtype");
  nb::object shape = interned("shape");
  nb::object stride = interned("stride");
  nb::object data_ptr = interned("data_ptr");
  nb::object nbytes = interned("nbytes");
  nb::object is_contiguous = interned("is_contiguous");
  nb::object is_conj = interned("is_conj");
  nb::object is_neg = interned("is_neg");
  nb::object is_cuda = interned("is_cuda");
  nb::object is_cpu = interned("is_cpu");
  nb::object get_device = interned("get_device");
  std::array<nb::object, kDTypeCount> dtypes;

  Torch() {
    for (int index = 0; index < kDTypeCount; ++index) {
      const std::string_view name = name_of(static_cast<DType>(index));
      dtypes[index] = module.attr(nb::str(name.data(), name.size()));
    }
  }

  static nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }
};

const Torch* torch = nullptr;  // NOLINT(*-avoid-non-const-global-variables): set once, at import.

/// What `Tensor::owner` points to.
struct Owner {
  nb::object tensor;
  Tensor whole;

  Owner(nb::object tensor, Tensor whole) : tensor(std::move(tensor)), whole(std::move(whole)) {}
  Owner(const Owner&) = delete;
  Owner(Owner&&) = delete;
  Owner& operator=(const Owner&) = delete;
  Owner& operator=(Owner&&) = delete;
  ~Owner() {
    const nb::gil_scoped_acquire gil;
    tensor.reset();
  }
};

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object attribute(nb::handle object, nb::handle name) { return checked(PyObject_GetAttr(object.ptr(), name.ptr())); }
nb::object call(nb::handle object, nb::handle name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}

nb::object tuple_of(const std::array<int64_t, Tensor::kMaxDims>& values, int dims) {
  nb::object tuple = checked(PyTuple_New(dims));
  for (int dim = 0; dim < dims; ++dim) PyTuple_SetItem(tuple.ptr(), dim, PyLong_FromLongLong(values[dim]));
  return tuple;
}

void adopt(Tensor& tensor, nb::object object) {
  tensor.data = PyLong_AsVoidPtr(call(object, torch->data_ptr).ptr());
  tensor.owner = std::make_shared<Owner>(std::move(object), tensor);
}

[[noreturn]] void refuse(std::string_view name, std::string_view what, nb::handle value, std::string_view expected) {
  raise(ErrorCode::kInvalidArgument, "{} {} {}; expected {}", name, what, nb::str(value).c_str(), expected);
}

/// Also checks that it is a tensor.
std::optional<DType> dtype_of(nb::handle tensor, std::string_view name) {
  if (PyType_IsSubtype(Py_TYPE(tensor.ptr()), reinterpret_cast<PyTypeObject*>(torch->tensor_type.ptr())) == 0) {
    refuse(name, "is a", tensor.type(), "a tensor");
  }
  const nb::object dtype = attribute(tensor, torch->dtype);
  const auto* known = std::ranges::find_if(torch->dtypes, [&](const nb::object& other) { return other.is(dtype); });
  if (known == torch->dtypes.end()) return std::nullopt;
  return static_cast<DType>(known - torch->dtypes.begin());
}

Device device_of(nb::handle tensor, std::string_view name) {
  if (attribute(tensor, torch->is_cuda).is(Py_True)) return nb::cast<Device>(call(tensor, torch->get_device));
  if (!attribute(tensor, torch->is_cpu).is(Py_True)) refuse(name, "is on", tensor.attr("device"), "cpu or cuda");
  return kCpu;
}

bool has_strides(const Tensor& tensor, Strides strides) {
  const int first = strides == Strides::kContiguous ? 0 : tensor.dims - (strides == Strides::kDenseRows ? 1 : 0);
  int64_t stride = 1;
  for (int dim = tensor.dims - 1; dim >= first; --dim) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] != stride) return tensor.extent_bytes() == 0;
    stride *= tensor.shape[dim];
  }
  return true;
}

}  // namespace

void import_torch() { torch = new Torch; }  // NOLINT(*-owning-memory)

Tensor from_python(nb::handle tensor, std::string_view name, Strides strides) {
  Tensor view;
  if (tensor.is_none()) return view;
  const std::optional<DType> dtype = dtype_of(tensor, name);
  if (!dtype) refuse(name, "has dtype", tensor.attr("dtype"), "a plain type; view other rows as uint8");
  view.dtype = *dtype;
  view.device = device_of(tensor, name);

  const nb::object shape = attribute(tensor, torch->shape);
  const nb::object stride = call(tensor, torch->stride);
  view.dims = static_cast<int>(PyTuple_Size(shape.ptr()));
  if (view.dims < 1 || view.dims > Tensor::kMaxDims) refuse(name, "has shape", nb::list(shape), "1 to 3 dimensions");
  for (int dim = 0; dim < view.dims; ++dim) {
    view.shape[dim] = PyLong_AsLongLong(PyTuple_GetItem(shape.ptr(), dim));
    view.strides[dim] = PyLong_AsLongLong(PyTuple_GetItem(stride.ptr(), dim));
  }
  if (!has_strides(view, strides)) return from_python(tensor.attr("contiguous")(), name, Strides::kKeep);
  adopt(view, nb::borrow(tensor));
  return view;
}

Tensor floats_from_python(nb::handle tensor, std::string_view name) {
  Tensor view = from_python(tensor, name, Strides::kContiguous);
  const bool converts =
      view.dtype == DType::kBFloat16 || view.dtype == DType::kFloat16 || view.dtype == DType::kFloat64;
  return converts ? from_python(tensor.attr("float")(), name, Strides::kContiguous) : view;
}

Tensor flat_from_python(nb::handle tensor, std::string_view name, Flatten flatten) {
  const DType dtype = dtype_of(tensor, name).value_or(DType::kUInt8);
  const Device device = device_of(tensor, name);
  if (!call(tensor, torch->is_contiguous).is(Py_True)) {
    refuse(name, "has strides", nb::list(call(tensor, torch->stride)), "a contiguous tensor");
  }
  if (call(tensor, torch->is_conj).is(Py_True) || call(tensor, torch->is_neg).is(Py_True)) {
    refuse(name, "is a conjugated or negated view of", tensor.attr("dtype"), "a tensor whose memory holds its values");
  }
  const int64_t elements = nb::cast<int64_t>(attribute(tensor, torch->nbytes)) / size_of(dtype);
  int64_t rows = 1;
  if (flatten == Flatten::kRows) {
    const nb::object shape = attribute(tensor, torch->shape);
    if (nb::len(shape) == 0) refuse(name, "has shape", nb::list(shape), "at least 1 dimension");
    rows = nb::cast<int64_t>(shape[0]);
  }
  Tensor view = Tensor::view(nullptr, dtype, device, {rows, elements / std::max<int64_t>(rows, 1)});
  adopt(view, nb::borrow(tensor));
  return view;
}

nb::handle owner_of(const Tensor& tensor) { return static_cast<const Owner*>(tensor.owner.get())->tensor; }

nb::object to_python(const Tensor& tensor) {
  if (!tensor) return nb::none();
  const auto& [object, whole] = *static_cast<const Owner*>(tensor.owner.get());
  if (tensor.data == whole.data && tensor.dims == whole.dims && tensor.shape == whole.shape) return object;
  const nb::object shape = tuple_of(tensor.shape, tensor.dims);
  const nb::object strides = tuple_of(tensor.strides, tensor.dims);
  // A caller's tensor is only ever cut short; only our own, which start their storage, are entered further on.
  const auto offset = (tensor.as<std::byte>() - whole.as<std::byte>()) / size_of(tensor.dtype);
  return offset == 0 ? object.attr("as_strided")(shape, strides) : object.attr("as_strided")(shape, strides, offset);
}

Allocator torch_allocator(Device device) {
  // As a tensor's owner, the device object is released under the GIL.
  const auto place = std::make_shared<Owner>(
      device == kCpu ? torch->module.attr("device")("cpu") : torch->module.attr("device")("cuda", device), Tensor{});
  return [place](Tensor& tensor, Stream /*stream*/) {
    const nb::gil_scoped_acquire gil;
    const nb::object shape = tuple_of(tensor.shape, tensor.dims);
    const nb::object strides = tuple_of(tensor.strides, tensor.dims);
    const std::array arguments{shape.ptr(), strides.ptr(), torch->dtypes[static_cast<int>(tensor.dtype)].ptr(),
                               place->tensor.ptr()};
    adopt(tensor, checked(PyObject_Vectorcall(torch->empty_strided.ptr(), arguments.data(), 2,
                                              torch->allocation_keywords.ptr())));
  };
}

Stream current_stream(Device device) {
  // `torch.cuda.current_stream` builds an object, and takes twenty times as long.
  return device == kCpu ? nullptr : PyLong_AsVoidPtr(torch->raw_stream(device).ptr());
}

}  // namespace expertway::python
