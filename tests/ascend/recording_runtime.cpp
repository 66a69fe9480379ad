// Stands in for libascendcl, with the signatures of its real header, and records each call.
#include <acl/acl_rt.h>

#include <cstdint>
#include <vector>

namespace {

// A launch, or with no `kernel`, a write of `size` bytes to `target`: from `source`, or of zeros.
struct Call {
  int64_t target, source, kernel, programs, stream, dynamic_buffer, size;
  char block[1024];
};

std::vector<Call> calls;

}  // namespace

extern "C" {

aclError launch_status = ACL_SUCCESS;

int call_count() { return calls.size(); }
Call* call_at(int index) { return &calls[index]; }
void forget_calls() { calls.clear(); }

aclError aclrtGetHardwareSyncAddr(void** address) {
  *address = reinterpret_cast<void*>(0xff75);
  return ACL_SUCCESS;
}

aclError aclrtMemsetAsync(void* target, size_t, int32_t value, size_t size, aclrtStream stream) {
  calls.push_back({int64_t(target), value, 0, 0, int64_t(stream), 0, int64_t(size), {}});
  return ACL_SUCCESS;
}

aclError aclrtMemcpyAsync(void* target, size_t, const void* source, size_t size,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  calls.push_back({int64_t(target), int64_t(source), 0, 0, int64_t(stream), 0, int64_t(size), {}});
  return kind == ACL_MEMCPY_HOST_TO_DEVICE ? ACL_SUCCESS : ACL_ERROR_INVALID_PARAM;
}

aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle kernel, uint32_t programs, aclrtStream stream,
                                       aclrtLaunchKernelCfg* config, void* block, size_t size,
                                       aclrtPlaceHolderInfo*, size_t) {
  if (size > sizeof(Call::block)) return ACL_ERROR_INVALID_PARAM;
  Call& call = calls.emplace_back();
  call = {0, 0, int64_t(kernel), programs, int64_t(stream), 0, int64_t(size), {}};
  __builtin_memcpy(call.block, block, size);
  for (size_t at = 0; config && at < config->numAttrs; ++at) {
    if (config->attrs[at].id == ACL_RT_LAUNCH_KERNEL_ATTR_DYN_UBUF_SIZE) {
      call.dynamic_buffer = config->attrs[at].value.dynUBufSize;
    }
  }
  return launch_status;
}

}  // extern "C"
