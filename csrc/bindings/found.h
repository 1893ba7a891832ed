// What a scan found, which may still be on a GPU.
#pragma once

#include "bindings/walk.h"

namespace numguard::bindings {

struct Scan {
  std::shared_ptr<const Outline> outline;
  std::vector<Finding> on_host;
  py::object rows = py::none();
  void* stream = nullptr;
  int64_t rows_offset = 0;  // in bytes

  // `(place, NaN, +inf, -inf, first index)` for each bad tensor. This is what waits.
  py::list findings() const {
    std::vector<Finding> all = on_host;
    if constexpr (kWithCuda) {
      if (!rows.is_none()) read_rows(all);
    }
    py::list found;
    for (const Finding& each : all)
      found.append(
          py::make_tuple(each.place, each.count[0], each.count[1], each.count[2], each.first));
    return found;
  }

#ifdef NG_WITH_CUDA
  void read_rows(std::vector<Finding>& all) const {
    const View there = fresh_view(rows);
    const OnDevice on(there.device);
    const int64_t places = outline->nodes.size();
    std::vector<int64_t> here(4 * places);
    const py::gil_scoped_release released;
    if (stream != on.launch().stream) cuda::wait({stream, nullptr, nullptr});
    cuda::read_back(here.data(), there.data + rows_offset, 8 * here.size(), on.launch());
    for (int64_t place = 0; place < places; ++place) {
      const int64_t* const row = &here[4 * place];
      if (row[kFinite]) all.push_back({place, {row[0], row[1], row[2]}, kLastIndex - row[kFinite]});
    }
  }
#else
  void read_rows(std::vector<Finding>&) const;
#endif
};

}  // namespace numguard::bindings
