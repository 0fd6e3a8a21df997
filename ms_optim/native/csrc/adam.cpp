#include <cmath>
#include <numeric>

#include "numbers.h"
#include "pool.h"
#include "prefetch.h"
#include "rules.h"

namespace mso {
namespace {

// A running mean's two weights, each rounded from double: 1 - 0.999f is off by 1e-5 of itself.
struct Mean {
  explicit Mean(double beta) : keep(beta), take(1 - beta) {}
  float operator()(float mean, float value) const { return keep * mean + take * value; }
  float keep, take;
};

double correction(const AdamSettings& settings, double beta, Size step) {
  return settings.bias_correction ? 1 - std::pow(beta, step) : 1;
}

template <bool kAmsgrad, bool kDecoupled>
void adam_chunk(const Entry& entry, const AdamSettings& settings, float m_factor, float root_factor,
                Range chunk) {
  const Size offset = chunk.begin, count = chunk.size();
  const Entry::Buffers buffers = entry.buffers();
  const float* gradient = read_floats(entry.gradient, offset, count, buffers.gradient);
  float *m = entry.m.open(offset, count, buffers.m), *v = entry.v.open(offset, count, buffers.v);
  float* max_v = kAmsgrad ? entry.max_v.open(offset, count, buffers.max_v) : nullptr;
  float* weight = entry.weight.open(offset, count);
  const Mean first(settings.beta1), second(settings.beta2);
  const float sign = settings.maximize ? -1 : 1, eps = settings.eps;
  const float rate = entry.rate, decay = entry.decay;
  vectorized([=] {
    const auto update_one = [=](Size i) {
      const float p = weight[i];
      const float g = kDecoupled ? sign * gradient[i] : sign * gradient[i] + decay * p;
      // Loads come first: one would wait for a store to the same offset in another page.
      const float mean = first(m[i], g), largest = kAmsgrad ? max_v[i] : 0;
      float square = second(v[i], g * g);
      m[i] = mean, v[i] = square;
      if constexpr (kAmsgrad) square = max_v[i] = largest > square ? largest : square;
      const float update = mean * m_factor / (std::sqrt(square) * root_factor + eps);
      weight[i] = p - rate * (kDecoupled ? update + decay * p : update);
    };
    stream(count, update_one, weight, gradient, m, v);
  });
  entry.weight.close(offset, count);
  entry.m.close(offset, count, m);
  entry.v.close(offset, count, v);
  if (kAmsgrad) entry.max_v.close(offset, count, max_v);
}

}  // namespace

void update_adam(const Entry& entry, const AdamSettings& settings) {
  const float m_factor = 1 / correction(settings, settings.beta1, entry.step);
  const float root_factor = 1 / std::sqrt(correction(settings, settings.beta2, entry.step));
  const auto rule = settings.amsgrad
                        ? (settings.decoupled ? adam_chunk<true, true> : adam_chunk<true, false>)
                        : (settings.decoupled ? adam_chunk<false, true> : adam_chunk<false, false>);
  const Size size = entry.gradient.size;
  parallel_for(ceil_div(size, kChunk), [&](Size index) {
    rule(entry, settings, m_factor, root_factor, nth_range(index, kChunk, size));
  });
}

// Two passes, since the trust ratio needs the whole update's norm. The second works the update
// out again, which costs less than keeping it.
void update_lamb(const Entry& entry, const AdamSettings& settings) {
  const Size size = entry.gradient.size, chunks = ceil_div(size, kChunk);
  const Mean first(settings.beta1), second(settings.beta2);
  const float inside = settings.eps_inside_sqrt ? settings.eps : 0;
  const float outside = settings.eps_inside_sqrt ? 0 : settings.eps;
  const auto direction = [=, decay = entry.decay](float m, float v, float weight) {
    return m / (std::sqrt(v + inside) + outside) + decay * weight;
  };

  std::vector<double> weight_squares(chunks);
  const double update_squares = parallel_sum(chunks, [&](Size index) {
    const Size offset = index * kChunk, count = nth_range(index, kChunk, size).size();
    const Entry::Buffers buffers = entry.buffers();
    const float* g = read_floats(entry.gradient, offset, count, buffers.gradient);
    float *m = entry.m.open(offset, count, buffers.m), *v = entry.v.open(offset, count, buffers.v);
    const float* weight = entry.weight.open(offset, count);
    const double squares = vectorized([=] {
      constexpr Size kPart = 512;
      double sum = 0;
      for (Size begin = 0; begin < count; begin += kPart) {
        float update[kPart];
        const Size end = std::min(count, begin + kPart);
#pragma omp simd
        for (Size i = begin; i < end; ++i) {
          const float mean = m[i] = first(m[i], g[i]), square = v[i] = second(v[i], g[i] * g[i]);
          update[i - begin] = direction(mean, square, weight[i]);
        }
        sum += sum_of_squares(update, end - begin);
      }
      return sum;
    });
    weight_squares[index] = vectorized([=] { return sum_of_squares(weight, count); });
    entry.m.close(offset, count, m);
    entry.v.close(offset, count, v);
    return squares;
  });

  const double squares = std::accumulate(weight_squares.begin(), weight_squares.end(), 0.0);
  const double trust =
      squares == 0 || update_squares == 0
          ? 1
          : std::clamp(std::sqrt(squares / update_squares), settings.min_trust, settings.max_trust);
  const float rate = entry.rate * trust *
                     std::sqrt(correction(settings, settings.beta2, entry.step)) /
                     correction(settings, settings.beta1, entry.step);
  parallel_for(chunks, [&](Size index) {
    const Size offset = index * kChunk, count = nth_range(index, kChunk, size).size();
    const Entry::Buffers buffers = entry.buffers();
    const float *m = entry.m.open(offset, count, buffers.m),
                *v = entry.v.open(offset, count, buffers.v);
    float* weight = entry.weight.open(offset, count);
    vectorized([=] {
#pragma omp simd
      for (Size i = 0; i < count; ++i) weight[i] -= rate * direction(m[i], v[i], weight[i]);
    });
    entry.weight.close(offset, count);
  });
}

}  // namespace mso
