// Every rule for small matrices. One listed here gets its CPU loops, CUDA kernel and binding.
#pragma once

#include "core/rule_list.h"
#include "core/small/cholesky.h"
#include "core/small/decompositions.h"
#include "core/small/systems.h"

namespace numguard {

// numguard/ops/linalg/small.py has the same sizes.
using SmallRules = RuleList<SmallInverse<2>, SmallInverse<3>, SmallInverse<4>, SmallSolve<2>,
                            SmallSolve<3>, SmallSolve<4>, SmallCholesky<2>, SmallCholesky<3>,
                            SmallCholesky<4>, SmallDecomposition<2, 1>, SmallDecomposition<3, 1>,
                            SmallDecomposition<2, 2>, SmallDecomposition<3, 2>>;

}  // namespace numguard
