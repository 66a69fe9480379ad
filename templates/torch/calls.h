// How an operator is registered and called: its stack of values, its device, and its last error.
#pragma once
#include <optional>
#include <utility>

#include "torch/tensor.h"

namespace kernelgen::native {

// The callee owns what the stack holds, so every argument is taken before anything can throw.
class Stack {
 public:
  explicit Stack(StableIValue* values) : values_(values), next_(values) {}

  template <class T>
  T take() { return unbox<T>(*next_++); }

  template <class T>
  std::optional<T> take_optional() {
    const std::unique_ptr<StableIValue> box(take<StableIValue*>());
    return box ? std::optional(unbox<T>(*box)) : std::nullopt;
  }

  Tensor take_tensor(const char* name) { return {take<AtenTensorHandle>(), name}; }

  Tensor take_optional_tensor(const char* name) {
    return {take_optional<AtenTensorHandle>().value_or(nullptr), name};
  }

  std::string take_text() {
    const StringHandle handle = take<StringHandle>();
    std::string copy(ask(torch_string_c_str, handle), ask(torch_string_length, handle));
    torch_delete_string(handle);
    return copy;
  }

  void give(Tensor& result) { values_[0] = box(result.release()); }

  // An operator cannot return None, so the list has only the results that are present.
  void give_list(std::initializer_list<Tensor*> results) {
    const StableListHandle list = ask(torch_new_list_reserve_size, results.size());
    for (Tensor* each : results) {
      if (each->has_value()) must(torch_list_push_back(list, box(each->release())), "fill a list");
    }
    values_[0] = box(list);
  }

 private:
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

  template <class T>
  static T unbox(StableIValue value) {
    T unboxed;
    std::memcpy(&unboxed, &value, sizeof unboxed);
    return unboxed;
  }

  static StableIValue box(void* handle) { return reinterpret_cast<uintptr_t>(handle); }

  StableIValue *values_, *next_;
};

// Makes a device the current one, and gives its current stream.
class OnDevice {
 public:
  explicit OnDevice([[maybe_unused]] Device device) {
#ifdef USE_CUDA
    if (device.is_host()) return;
    guard_.reset(ask(aoti_torch_create_cuda_guard, device.index));
    stream = ask(aoti_torch_get_current_cuda_stream, device.index);
#endif
  }

  void* stream = nullptr;

#ifdef USE_CUDA
 private:
  struct Deleter {
    void operator()(CUDAGuardHandle guard) const { aoti_torch_delete_cuda_guard(guard); }
  };
  std::unique_ptr<CUDAGuardOpaque, Deleter> guard_;
#endif
};

// AOTInductor turns an operator's exception into a status, so the message is kept here too.
inline thread_local std::string last_error;

template <void (*Operator)(Stack)>
void boxed(StableIValue* values, uint64_t, uint64_t) {
  try {
    Operator(Stack(values));
  } catch (const std::exception& error) {
    last_error = error.what();
    throw;
  }
}

// An operator that Python or another library has defined is left to that. Registrations last as
// long as the process.
template <void (*Operator)(Stack)>
void define(const std::string& name, const char* schema) {
  TorchLibraryHandle library;
  must(aoti_torch_library_init_fragment("kernelgen", __FILE__, __LINE__, &library), "register");
  if (aoti_torch_library_def(library, (name + schema).c_str()) != AOTI_TORCH_SUCCESS) return;
  must(aoti_torch_library_init_impl("kernelgen", "CompositeExplicitAutograd", __FILE__, __LINE__,
                                    &library),
       "register");
  must(torch_library_impl(library, name.c_str(), boxed<Operator>, TORCH_ABI_VERSION), "register");
}

}  // namespace kernelgen::native
