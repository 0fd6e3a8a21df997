#include "isa.h"

#include <atomic>

#ifdef MSO_X86
#include "bf16_instructions.h"
#include "int16_instructions.h"
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace mso {
namespace {
std::atomic<Isa> chosen{Isa::kGeneric};
}

bool supported(Isa isa) {
#ifdef MSO_X86
  switch (isa) {
    case Isa::kGeneric:
      return true;
    case Isa::kAvx2:
      return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    case Isa::kAvxVnni:
      return supported(Isa::kAvx2) && has_avx_vnni();
    case Isa::kAvx512:
      return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
             __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
    case Isa::kAvx512Vnni:
      return supported(Isa::kAvx512) && __builtin_cpu_supports("avx512vnni");
    case Isa::kAvx512Bf16:
      return supported(Isa::kAvx512Vnni) && has_avx512_bf16();
    case Isa::kAmx:
      return supported(Isa::kAvx512Bf16) && enable_amx();
  }
#endif
  return isa == Isa::kGeneric;
}

Isa current_isa() { return chosen.load(std::memory_order_relaxed); }

void use_isa(Isa isa) {
  require(supported(isa), "this processor lacks those instructions");
  chosen = isa;
}

#if defined(__x86_64__)
FloatMode::FloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x9FC0); }
FloatMode::~FloatMode() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
FloatMode::FloatMode() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(1UL << 24));
}
FloatMode::~FloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#else
FloatMode::FloatMode() = default;
FloatMode::~FloatMode() = default;
#endif

}  // namespace mso
