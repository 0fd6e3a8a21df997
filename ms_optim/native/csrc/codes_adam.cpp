// Adam on codes in one pass. Its four divisions and roots set the pace, so they are split between
// two loops, where the other arithmetic and the reading of memory hide behind them.
#include "adam.h"
#include "codes_avx2.h"
#include "prefetch.h"

namespace mso {

#ifdef MSO_X86
namespace {

using namespace avx2;

struct Codes {
  std::uint8_t* codes;
  float* scales;
};

template <class Rule>
MSO_AVX2 void update_block(const Rule rule, const Dither& dither, const float* gradient,
                           float* weight, Codes m, Codes v) {
  constexpr Size kAhead = 2 * kBlock;
  alignas(32) float means[kBlock], roots[kBlock];
  for (Size group = 0; group < 8; ++group) {
    const float m_scale = m.scales[group], v_scale = v.scales[group];
    for (Size line : {0, 16}) fetch_line(gradient, group * kGroup + kAhead + line);
    for (Size j = 0; j < kGroup; j += 8) {
      const Size i = group * kGroup + j;
      const __m256 g = rule.gradient(_mm256_loadu_ps(gradient + i), _mm256_loadu_ps(weight + i));
      _mm256_store_ps(means + i, rule.first(signed_eight(m.codes + i, m_scale), g));
      _mm256_store_ps(roots + i,
                      _mm256_sqrt_ps(rule.second(squares_eight(v.codes + i, v_scale), g * g)));
    }
  }
  const SignedBlock first(means, m.scales);
  const RootsBlock second(roots, v.scales);
  for (Size group = 0; group < 8; ++group) {
    for (Size line : {0, 16}) fetch_line(weight, group * kGroup + kAhead + line);
    for (Size j = 0; j < kGroup; j += 8) {
      const Size i = group * kGroup + j;
      const __m256 p = _mm256_loadu_ps(weight + i);
      _mm256_storeu_ps(weight + i,
                       rule.moved(p, _mm256_load_ps(means + i), _mm256_load_ps(roots + i)));
    }
    first.encode(group, dither, m.codes);
    second.encode(group, dither, v.codes);
  }
}

}  // namespace
#endif

template <class Rule>
Size update_codes(const Entry& entry, const Rule& rule, Range chunk) {
#ifdef MSO_X86
  if (current_isa() < Isa::kAvx2) return 0;
  const Size size = chunk.size() / kBlock * kBlock;
  const Entry::Buffers buffers = entry.buffers();
  auto* m = static_cast<std::uint8_t*>(entry.m.open_stored(chunk.begin, size, buffers.m));
  auto* v = static_cast<std::uint8_t*>(entry.v.open_stored(chunk.begin, size, buffers.v));
  const Dither dither(entry.step);
  for (Size done = 0; done < size; done += kBlock) {
    const Size offset = chunk.begin + done, group = offset / kGroup;
    const float* gradient = read_floats(entry.gradient, offset, kBlock, buffers.gradient);
    float* weight = entry.weight.open(offset, kBlock, buffers.weight);
    update_block(rule, dither, gradient, weight, {m + done, entry.m.scales + group},
                 {v + done, entry.v.scales + group});
    entry.weight.close(offset, kBlock, weight);
  }
  entry.m.close_stored(chunk.begin, size, m);
  entry.v.close_stored(chunk.begin, size, v);
  return size;
#else
  return 0;
#endif
}

template Size update_codes(const Entry&, const Adam<true>&, Range);
template Size update_codes(const Entry&, const Adam<false>&, Range);

}  // namespace mso
