// What the kernels of Adam and Lamb share.
#pragma once

#include <cmath>

#include "plan.h"

// A vector cannot be passed to a function that was compiled without its instructions.
#define MSO_INLINE __attribute__((always_inline))
#pragma GCC diagnostic ignored "-Wpsabi"

namespace mso {

// A running mean's two weights, each rounded from double: 1 - 0.999f is off by 1e-5 of itself.
struct Mean {
  explicit Mean(double beta) : keep(beta), take(1 - beta) {}
  template <class T>
  MSO_INLINE T operator()(T mean, T value) const {
    return keep * mean + take * value;
  }
  float keep, take;
};

inline double correction(const AdamSettings& settings, double beta, Size step) {
  return settings.bias_correction ? 1 - std::pow(beta, step) : 1;
}

// Adam's arithmetic on one entry, or on a vector of them.
template <bool kDecoupled>
struct Adam {
  Adam(const Entry& entry, const AdamSettings& settings)
      : first(settings.beta1),
        second(settings.beta2),
        sign(settings.maximize ? -1 : 1),
        eps(settings.eps),
        rate(entry.rate),
        decay(entry.decay),
        m_factor(1 / correction(settings, settings.beta1, entry.step)),
        root_factor(1 / std::sqrt(correction(settings, settings.beta2, entry.step))) {}

  template <class T>
  MSO_INLINE T gradient(T g, T p) const {
    return kDecoupled ? sign * g : sign * g + decay * p;
  }

  template <class T>
  MSO_INLINE T moved(T p, T mean, T root) const {
    const T update = mean * m_factor / (root * root_factor + eps);
    return p - rate * (kDecoupled ? update + decay * p : update);
  }

  Mean first, second;
  float sign, eps, rate, decay, m_factor, root_factor;
};

// A shortcut with the same bits, for codes without AMSGrad. It returns how many of the chunk's
// first entries it has updated, which is none without AVX2.
template <class Rule>
Size update_codes(const Entry& entry, const Rule& rule, Range chunk);

}  // namespace mso
