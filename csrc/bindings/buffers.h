// A model's buffers beside their good copies, for as long as the model holds the same ones.
#pragma once

#include "bindings/walk.h"

namespace numguard::bindings {

// It owns no Python object, since the collector could not see a cycle through it. Its owner keeps
// alive the dicts and tensors that it was made from.
class Buffers {
 public:
  struct Entry {
    py::handle name, tensor;
    View view;
    bool is_checked;
    int64_t writes;
  };

  // `tables` are each module's dicts of submodules and of buffers. An entry is `(name, buffer, good
  // copy, is checked)`.
  Buffers(const py::list& tables, const py::list& entries) {
    for (const py::handle table : tables) {
      decline_unless(PyDict_Check(table.ptr()));
      tables_.push_back({table, PyDict_GET_SIZE(table.ptr())});
      for (const auto member : py::reinterpret_borrow<py::dict>(table))
        members_.push_back(member.second.ptr());
    }
    for (const py::handle entry : entries) {
      const auto item = [&](int k) { return py::handle(PyTuple_GET_ITEM(entry.ptr(), k)); };
      const View live = view(item(1)), good = view(item(2));
      decline_unless(has_layout_of(live, good) && !live.may_overlap_itself() &&
                     !ask(torch.is_inference, item(1)) &&
                     (!is_float(live.dtype) || live.is_real_float()) &&
                     (entries_.empty() || live.device == entries_[0].view.device));
      entries_.push_back({item(0), item(1), live, as_flag(item(3)) && live.is_real_float(), 0});
      if (live.count) pairs_.push_back({live.data, good.data, live.count * live.item_size});
    }
    note_writes();
  }

  const std::vector<Entry>& entries() const { return entries_; }
  const std::vector<BufferPair>& pairs() const { return pairs_; }

  bool has_same_members() const {
    auto expected = members_.begin();
    for (const auto& [table, size] : tables_) {
      if (PyDict_GET_SIZE(table.ptr()) != size) return false;
      PyObject* member;
      for (Py_ssize_t place = 0, i = 0; i < size; ++i) {
        if (!PyDict_Next(table.ptr(), &place, nullptr, &member) || member != *expected++)
          return false;
      }
    }
    return true;
  }

  // The same tensor may have been resized, or given other memory.
  bool is_current() const {
    return has_same_members() && std::all_of(entries_.begin(), entries_.end(), [](const Entry& it) {
             const View now = fresh_view(it.tensor);
             return now.data == it.view.data && has_layout_of(now, it.view);
           });
  }

  void note_writes() {
    for (Entry& entry : entries_) entry.writes = count_writes(entry);
  }

  // The places of the buffers that were written since `note_writes`.
  py::list written() const {
    py::list places;
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (count_writes(entries_[i]) != entries_[i].writes) places.append(i);
    }
    return places;
  }

 private:
  static int64_t count_writes(const Entry& entry) {
    return PyLong_AsLongLong(attribute(entry.tensor, NG_NAME("_version")).ptr());
  }

  static bool has_layout_of(const View& a, const View& b) {
    return a.device == b.device && a.has_dtype_of(b) && a.has_shape_of(b) &&
           std::equal(a.stride, a.stride + a.ndim, b.stride);
  }

  std::vector<std::pair<py::handle, Py_ssize_t>> tables_;  // with their sizes
  std::vector<PyObject*> members_;
  std::vector<Entry> entries_;
  std::vector<BufferPair> pairs_;
};

}  // namespace numguard::bindings
