// Adam in one pass over memory, with a learning rate for each member.
#pragma once
#include "call.h"

namespace abreast::ABREAST_ISA {

template <class T, bool kAmsgrad>
void step_elements(const Adam& call, Index tensor, Index begin, Index end) {
  T *parameter = call.data<T>(Adam::kParameter, tensor), *peak = kAmsgrad ? call.data<T>(Adam::kPeak, tensor) : nullptr;
  T *mean = call.data<T>(Adam::kMean, tensor), *square = call.data<T>(Adam::kSquare, tensor);
  const T* grad = call.data<T>(Adam::kGrad, tensor);
  const double steps = *call.data<float>(Adam::kSteps, tensor), first = 1 - std::pow(call.beta1, steps);
  const T beta1 = call.beta1, rest1 = 1 - call.beta1, beta2 = call.beta2, rest2 = 1 - call.beta2, eps = call.eps;
  const T unbias = 1 / std::sqrt(1 - std::pow(call.beta2, steps));
  const Index each = call.size(tensor) / call.members;
  while (begin < end) {
    const Index member = begin / each, stop = std::min(end, (member + 1) * each);
    const T rate = call.rates[member] / first;
#pragma omp simd
    for (Index i = begin; i < stop; ++i) {
      const T g = grad[i], m = beta1 * mean[i] + rest1 * g;
      T v = beta2 * square[i] + rest2 * g * g;
      mean[i] = m;
      square[i] = v;
      if constexpr (kAmsgrad) peak[i] = v = v < peak[i] ? peak[i] : v;
      parameter[i] -= rate * m / (std::sqrt(v) * unbias + eps);
    }
    begin = stop;
  }
}

// A thread takes the same share of each tensor as it does in torch's operators, which its cache may still hold.
template <class T>
void step_shares(Index first, Index last, void* context) {
  const Adam& call = *static_cast<const Adam*>(context);
  for (Index tensor = 0; tensor < call.count; ++tensor) {
    // Shares start at multiples of a member or of a block, so no element's rounding depends on the number of threads.
    const Index each = call.size(tensor) / call.members, block = 1024;
    const auto start = [&](Index share) {
      const Index at = share * call.size(tensor) / call.threads;
      return each ? at - at % each % block : 0;
    };
    (call.amsgrad ? step_elements<T, true> : step_elements<T, false>)(call, tensor, start(first), start(last));
  }
}

bool adam(const Adam& call) {
  const auto shares = call.item_size == sizeof(float) ? step_shares<float> : step_shares<double>;
  return call.parallel_for(0, call.threads, 1, shares, const_cast<Adam*>(&call)) == 0;
}

}  // namespace abreast::ABREAST_ISA
