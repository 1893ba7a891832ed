// This instruction set's entries in the table of cpu/isa.h.
#pragma once

#include "cpu/isa.h"

namespace numguard::cpu::NG_ISA {

void elementwise(const ElementwiseJob&, Span, Counts&);
void scan(const ScanTensor&, const ScanLoop*, const ScanEffects&, Span, Finding&);
SizeBits measure(const ScanTensor&, const ScanLoop*, Span);
void total_norm(const ScanTensor&, const ScanLoop*, Order, Span, NormSum&);
void rows(const RowJob&, Span, Counts&);
void fixed(const FixedJob&, Span, Counts&);
void small_matrices(const SmallJob&, Span, Counts&);
void project_points(const ProjectJob&, int64_t, Span, double*, Counts&);
void project_cameras(const ProjectJob&, Span, Counts&);
void index(const IndexJob&, Span, Span, Counts&);
void coordinates(const CoordinateJob&, Span, Counts&);
void sample(const SampleJob&, Span, Span, Counts&);

}  // namespace numguard::cpu::NG_ISA
