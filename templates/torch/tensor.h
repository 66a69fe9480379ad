// A tensor behind torch's stable C interface, with the checks that Python's bindings make.
#pragma once
#include <torch/csrc/stable/c/shim.h>

#include <initializer_list>
#include <memory>

#include "torch/words.h"

namespace kernelgen::native {

// Torch has logged the reason.
inline void must(AOTITorchError status, const char* task = "read an argument") {
  if (status != AOTI_TORCH_SUCCESS) throw RuntimeError(text("torch could not ", task));
}

template <class Handle, class Result>
Result ask(AOTITorchError (*question)(Handle, Result*), Handle handle) {
  Result result;
  must(question(handle, &result));
  return result;
}

struct Type {
  int32_t (*code)();
  const char* name;
};

using Types = std::initializer_list<Type>;

struct Device {
  int32_t type, index;

  bool is_host() const { return type == aoti_torch_device_type_cpu(); }
  bool operator==(Device other) const {
    return type == other.type && (is_host() || index == other.index);
  }
};

inline std::ostream& operator<<(std::ostream& stream, Device device) {
  if (device.is_host()) return stream << "cpu";
  const bool is_gpu = device.type == aoti_torch_device_type_cuda();
  return stream << (is_gpu ? "cuda:" : "another device:") << device.index;
}

// What a kernel does with a tensor, or lets it be.
enum Use { kPlain = 0, kStrided = 1, kWritten = 2, kCast = 4 };

// It owns its handle. One without a handle is an optional tensor that is absent.
class Tensor {
 public:
  Tensor() = default;
  Tensor(AtenTensorHandle handle, const char* name) : handle_(handle), name_(name) {}

  static Tensor empty(const Shape& shape, int32_t type, Device device, bool is_pinned = false) {
    Shape strides(shape.size(), 1);
    for (size_t axis = shape.size(); axis > 1; --axis) {
      strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(shape[axis - 1], 1);
    }
    const auto allocate = is_pinned ? aoti_torch_empty_strided_pinned : aoti_torch_empty_strided;
    AtenTensorHandle handle;
    must(allocate(shape.size(), shape.data(), strides.data(), type, device.type, device.index,
                  &handle),
         "allocate a tensor");
    return {handle, "a result"};
  }

  bool has_value() const { return bool(handle_); }
  AtenTensorHandle release() { return handle_.release(); }

  int64_t rank() const { return ask(aoti_torch_get_dim, get()); }
  int64_t numel() const { return ask(aoti_torch_get_numel, get()); }
  int32_t type() const { return ask(aoti_torch_get_dtype, get()); }
  int64_t size(int axis) const { return ask(aoti_torch_get_sizes, get())[from_start(axis)]; }
  int64_t stride(int axis) const {
    return has_value() ? ask(aoti_torch_get_strides, get())[from_start(axis)] : 0;
  }
  Device device() const {
    return {ask(aoti_torch_get_device_type, get()), ask(aoti_torch_get_device_index, get())};
  }
  Shape shape() const {
    const int64_t* sizes = ask(aoti_torch_get_sizes, get());
    return Shape(sizes, sizes + rank());
  }

  // It becomes whichever pointer a field takes.
  struct Address {
    void* start;
    template <class T>
    operator T*() const { return static_cast<T*>(start); }
  };
  Address data() const { return {has_value() ? ask(aoti_torch_get_data_ptr, get()) : nullptr}; }

  void copy_from(const Tensor& source) {
    must(aoti_torch_copy_(get(), source.get(), false), "copy a tensor");
  }

  void check_rank(int64_t wanted) const {
    if (has_value() && rank() != wanted) {
      throw ValueError(text(name_, " must be ", wanted, "-D, got shape ", shape()));
    }
  }

  // What a `_type` field holds. A float that will be cast counts as the first type.
  int32_t type_among(Types types, int use = kPlain) const {
    if (!has_value()) return 0;
    const int32_t own = type();
    for (const Type& each : types) {
      if (each.code() == own) return &each - types.begin();
    }
    if (use & kCast && is_float(own)) return 0;
    std::string names;
    for (const Type& each : types) names += text(names.empty() ? "" : " or ", "torch.", each.name);
    throw TypeError(text(name_, " must be ", names));
  }

  // Becomes a tensor that the kernel can take, by a copy where that cannot change the result.
  void conform(Types types, Device wanted, std::initializer_list<int64_t> sizes, int use) {
    if (!has_value()) return;
    const int32_t taken = types.begin()[type_among(types, use)].code();
    if (!(device() == wanted)) {
      throw ValueError(text(name_, " must be on ", wanted, ", got ", device()));
    }
    if (!std::equal(sizes.begin(), sizes.end(), ask(aoti_torch_get_sizes, get()))) {
      throw ValueError(text(name_, " must have shape ", Shape(sizes), ", got ", shape()));
    }
    const bool has_strides = use & kStrided || ask(aoti_torch_is_contiguous, get());
    if (use & kWritten) {
      if (!has_strides) throw ValueError(text(name_, " must be contiguous"));
      if (use & kStrided) refuse_expanded();
    } else if (!has_strides || taken != type()) {
      become_copy(taken);
    }
  }

  // Becomes a copy unless its last axis is contiguous, and starts at multiples of so many bytes.
  void align_rows(int64_t alignment) {
    if (!has_value()) return;
    uintptr_t starts = reinterpret_cast<uintptr_t>(data().start);
    for (int axis = 0; axis + 1 < rank(); ++axis) {
      starts |= stride(axis) * aoti_torch_dtype_element_size(type());
    }
    if (stride(-1) != 1 || starts % alignment) become_copy(type());
  }

 private:
  struct Deleter {
    void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
  };

  static bool is_float(int32_t type) {
    for (auto code : {aoti_torch_dtype_float64, aoti_torch_dtype_float32, aoti_torch_dtype_float16,
                      aoti_torch_dtype_bfloat16, aoti_torch_dtype_float8_e4m3fn,
                      aoti_torch_dtype_float8_e5m2}) {
      if (code() == type) return true;
    }
    return false;
  }

  AtenTensorHandle get() const { return handle_.get(); }
  int from_start(int axis) const { return axis < 0 ? axis + rank() : axis; }

  void refuse_expanded() const {
    for (int axis = 0; axis < rank(); ++axis) {
      if (size(axis) > 1 && !stride(axis)) {
        throw ValueError(text(name_, " is expanded, so its elements share memory: clone it"));
      }
    }
  }

  void become_copy(int32_t new_type) {
    Tensor copy = empty(shape(), new_type, device());
    copy.copy_from(*this);
    handle_.reset(copy.release());
  }

  std::unique_ptr<AtenTensorOpaque, Deleter> handle_;
  const char* name_ = "";
};

}  // namespace kernelgen::native
