// Throws for bad data that a kernel found. Include a variant's header first, for the record.
#pragma once
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "torch/tensor.h"

namespace kernelgen::native {

// Throws the exception that a fault's code stands for. It is null if forward has checked the data.
using Thrower = void (*)(const kernelgen_fault& fault, const std::string& details);

// The record of one thread's kernels on one device. A kernel sets the mailbox, which is host
// memory, so the record is fetched only once there is a fault.
class FaultRecord {
 public:
  FaultRecord(Thrower thrower, Device device, const std::string& details)
      : thrower_(thrower), device_(device), details_(details) {
    const Device host = {aoti_torch_device_type_cpu(), 0};
    const Shape words = {sizeof(kernelgen_fault) / sizeof(int64_t)};
    const int32_t type = aoti_torch_dtype_int64();
    mailbox_ = Tensor::empty({1}, type, host, !device.is_host());
    copy_ = Tensor::empty(words, type, host);
    record_ = Tensor::empty(words, type, device);
    clear();
  }

  // The calling thread's. None can be made while a CUDA graph is captured.
  static FaultRecord& of(Thrower thrower, Device device, const std::string& details) {
    std::list<FaultRecord>& records = of_this_thread();
    for (FaultRecord& each : records) {
      if (each.thrower_ == thrower && each.device_ == device && each.details_ == details) {
        return each;
      }
    }
    return records.emplace_back(thrower, device, details);
  }

  // A kernel may outlive its thread, so records are never freed. The system uses a thread's id
  // again, which bounds their number.
  static std::list<FaultRecord>& of_this_thread() {
    thread_local std::list<FaultRecord>& own = []() -> auto& {
      static std::mutex mutex;
      static auto& all = *new std::map<std::thread::id, std::list<FaultRecord>>;
      const std::lock_guard lock(mutex);
      return all[std::this_thread::get_id()];
    }();
    return own;
  }

  kernelgen_fault* data() const { return record_.data(); }

  // Throws any fault that has arrived, without waiting for the device.
  void poll() {
    if (!*flag()) return;
    copy_.copy_from(record_);
    const kernelgen_fault fault = *static_cast<kernelgen_fault*>(copy_.data());
    clear();
    if (fault.code && thrower_) thrower_(fault, details_);
  }

 private:
  volatile int64_t* flag() const { return static_cast<int64_t*>(mailbox_.data()); }

  // The flag goes first, so that it is never clear while the record holds a new fault.
  void clear() {
    *flag() = 0;
    kernelgen_fault* blank = copy_.data();
    *blank = {};
    blank->mailbox = reinterpret_cast<intptr_t>(flag());
    record_.copy_from(copy_);
  }

  Thrower thrower_;
  Device device_;
  std::string details_;
  Tensor mailbox_, copy_, record_;
};

}  // namespace kernelgen::native
