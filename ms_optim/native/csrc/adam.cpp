#include "adam.h"

#include <numeric>

#include "numbers.h"
#include "pool.h"
#include "prefetch.h"
#include "rules.h"

namespace mso {
namespace {

template <bool kAmsgrad, class Rule>
void adam_chunk(const Entry& entry, const Rule rule, Range chunk) {
  const Size offset = chunk.begin, count = chunk.size();
  const Entry::Buffers buffers = entry.buffers();
  const float* gradient = read_floats(entry.gradient, offset, count, buffers.gradient);
  float *m = entry.m.open(offset, count, buffers.m), *v = entry.v.open(offset, count, buffers.v);
  float* max_v = kAmsgrad ? entry.max_v.open(offset, count, buffers.max_v) : nullptr;
  float* weight = entry.weight.open(offset, count, buffers.weight);
  vectorized([=] {
    const auto update_one = [=](Size i) {
      const float p = weight[i], g = rule.gradient(gradient[i], p);
      // Loads come first: one would wait for a store to the same offset in another page.
      const float mean = rule.first(m[i], g), largest = kAmsgrad ? max_v[i] : 0;
      float square = rule.second(v[i], g * g);
      m[i] = mean, v[i] = square;
      if constexpr (kAmsgrad) square = max_v[i] = largest > square ? largest : square;
      weight[i] = rule.moved(p, mean, std::sqrt(square));
    };
    stream(count, update_one, weight, gradient, m, v);
  });
  entry.weight.close(offset, count, weight);
  entry.m.close(offset, count, m, entry.step);
  entry.v.close(offset, count, v, entry.step);
  if (kAmsgrad) entry.max_v.close(offset, count, max_v, entry.step);
}

template <class Rule>
void adam_chunks(const Entry& entry, const AdamSettings& settings) {
  const Rule rule(entry, settings);
  const Size size = entry.gradient.size;
  parallel_for(ceil_div(size, kChunk), [&](Size index) {
    Range chunk = nth_range(index, kChunk, size);
    if (settings.amsgrad) return adam_chunk<true>(entry, rule, chunk);
    if (entry.m.scales) chunk.begin += update_codes(entry, rule, chunk);
    if (chunk.size()) adam_chunk<false>(entry, rule, chunk);
  });
}

}  // namespace

void update_adam(const Entry& entry, const AdamSettings& settings) {
  (settings.decoupled ? adam_chunks<Adam<true>> : adam_chunks<Adam<false>>)(entry, settings);
}

// Two passes, since the trust ratio needs the whole update's norm. The second works the update
// out again, which costs less than keeping it. Codes are too coarse for that, so they stay as they
// were until the second pass, which advances them again.
void update_lamb(const Entry& entry, const AdamSettings& settings) {
  const Size size = entry.gradient.size, chunks = ceil_div(size, kChunk);
  const Mean first(settings.beta1), second(settings.beta2);
  const float inside = settings.eps_inside_sqrt ? settings.eps : 0;
  const float outside = settings.eps_inside_sqrt ? 0 : settings.eps;
  const auto direction = [=, decay = entry.decay](float m, float v, float weight) {
    return m / (std::sqrt(v + inside) + outside) + decay * weight;
  };
  const bool coded = entry.m.scales;
  const auto close_moments = [&](Size offset, Size count, float* m, float* v) {
    entry.m.close(offset, count, m, entry.step);
    entry.v.close(offset, count, v, entry.step);
  };

  std::vector<double> weight_squares(chunks);
  const double update_squares = parallel_sum(chunks, [&](Size index) {
    const Size offset = index * kChunk, count = nth_range(index, kChunk, size).size();
    const Entry::Buffers buffers = entry.buffers();
    const float* g = read_floats(entry.gradient, offset, count, buffers.gradient);
    float *m = entry.m.open(offset, count, buffers.m), *v = entry.v.open(offset, count, buffers.v);
    const float* weight = entry.weight.open(offset, count, buffers.weight);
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
    if (!coded) close_moments(offset, count, m, v);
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
    float *m = entry.m.open(offset, count, buffers.m), *v = entry.v.open(offset, count, buffers.v);
    if (coded) {
      vectorized([=, g = read_floats(entry.gradient, offset, count, buffers.gradient)] {
#pragma omp simd
        for (Size i = 0; i < count; ++i) m[i] = first(m[i], g[i]), v[i] = second(v[i], g[i] * g[i]);
      });
    }
    float* weight = entry.weight.open(offset, count, buffers.weight);
    vectorized([=] {
#pragma omp simd
      for (Size i = 0; i < count; ++i) weight[i] -= rate * direction(m[i], v[i], weight[i]);
    });
    entry.weight.close(offset, count, weight);
    if (coded) close_moments(offset, count, m, v);
  });
}

}  // namespace mso
