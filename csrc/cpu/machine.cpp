// What the CPU and the operating system offer.
#include <stdexcept>

#include "cpu/cpu.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace numguard::cpu {

namespace baseline {
extern const Isa kIsa;
}
namespace avx2 {
extern const Isa kIsa;
}
namespace avx512 {
extern const Isa kIsa;
}

std::vector<const Isa*> supported_isas() {
  std::vector<const Isa*> isas = {&baseline::kIsa};
#ifdef NG_X86_ISAS
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA has F16C and BMI2 too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  isas.push_back(&avx2::kIsa);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back(&avx512::kIsa);
  }
#endif
  return isas;
}

static const Isa* chosen = supported_isas().back();

const Isa& isa() { return *chosen; }

void use_isa(const std::string& name) {
  std::string names;
  for (const Isa* each : supported_isas()) {
    if (name == each->name) return void(chosen = each);
    names += (names.empty() ? "" : ", ") + std::string(each->name);
  }
  throw std::invalid_argument("this CPU cannot run '" + name + "' kernels; it has " + names);
}

// A large result comes straight from the kernel, and faulting it in 4 KB at a time takes longer
// than any op here. As NumPy does for its own arrays, ask for huge pages.
void prepare_fresh_memory([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 32 << 20) return;  // below this, malloc mostly reuses memory that is already mapped
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1),
                  end = (address + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin,
          MADV_HUGEPAGE);  // only advice, so it may fail
#endif
}

}  // namespace numguard::cpu
