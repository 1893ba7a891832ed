#include "cpu/isa/loops.h"
#include "cpu/isa/pack.h"

#define NG_QUOTE(name) #name
#define NG_NAME(name) NG_QUOTE(name)

namespace numguard::cpu::NG_ISA {

extern const Isa kIsa;
const Isa kIsa = {NG_NAME(NG_ISA),
                  Pack<float>::kLanes,
                  elementwise,
                  scan,
                  measure,
                  total_norm,
                  rows,
                  fixed,
                  small_matrices,
                  project_points,
                  project_cameras,
                  index,
                  coordinates,
                  sample};

}  // namespace numguard::cpu::NG_ISA
