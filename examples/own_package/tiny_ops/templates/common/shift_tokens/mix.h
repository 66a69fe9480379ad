// The arithmetic, for CPUs and GPUs alike.
#pragma once

namespace kernelgen {

// Element `at`, mixed with that of the token `step` away, if there is such a token.
template <class Args, class T>
KERNELGEN_INLINE T mixed(const Args& args, const T* values, int64_t at, int step) {
  const int64_t token = at / args.width % args.tokens + step;
  const bool exists = token >= 0 && token < args.tokens;
  const float neighbour = exists ? to_float(values[at + step * args.width]) : 0.0f;
  return from_float<T>((1 - args.share) * to_float(values[at]) + args.share * neighbour);
}

}  // namespace kernelgen
