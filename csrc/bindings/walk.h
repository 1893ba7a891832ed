// Finding the tensors in plain containers and modules. Nothing is named: an outline keeps just
// enough to name one later, and keeps no tensor alive. Anything else is left to Python's walk.
#pragma once

#include <unordered_set>

#include "bindings/tensors.h"

namespace numguard::bindings {

// A node for each item that was met. In a flat list, a node's number is the item's place.
struct Outline {
  struct Node {
    py::object key;  // null for a place in a list
    int parent, place;
    int first_size = 0;
    uint8_t ndim = 0, code = 0, item_size = 0;
  };
  std::vector<Node> nodes;
  std::vector<int64_t> sizes;
  int64_t checked = 0;

  void note_layout(int place, const View& view) {
    Node& node = nodes[place];
    node.first_size = sizes.size(), node.ndim = view.ndim, node.code = view.code;
    node.item_size = view.item_size;
    for (int dim = 0; dim < view.ndim; ++dim) sizes.push_back(view.shape[dim]);
  }

  // `(keys from the root on, shape, DLPack's type code, bytes of an element)`.
  py::tuple describe(size_t number) const {
    const Node& leaf = nodes.at(number);
    py::list keys;
    for (const Node* node = &leaf; node; node = node->parent < 0 ? nullptr : &nodes[node->parent]) {
      if (node->key || node->place >= 0)
        keys.insert(0, node->key ? node->key : py::int_(node->place));
    }
    const int64_t* const shape = sizes.data() + leaf.first_size;
    return py::make_tuple(keys, Shape(shape, shape + leaf.ndim).as_tuple(), leaf.code,
                          leaf.item_size);
  }

  // The same for the same names, shapes and dtypes. Never 0.
  int64_t fingerprint() const {
    uint64_t state = 0;
    const auto mix = [&](uint64_t word) {
      state = (state ^ state >> 31 ^ word) * 0x9e3779b97f4a7c15;
    };
    for (const Node& node : nodes) {
      const Py_hash_t key = node.key ? PyObject_Hash(node.key.ptr()) : node.place;
      if (node.key && key == -1) throw py::error_already_set();
      mix(key), mix(node.parent), mix(node.ndim | node.code << 8 | node.item_size << 16);
    }
    for (const int64_t size : sizes) mix(size);
    return state >> 1 | 1;
  }
};

class Walk {
 public:
  Outline outline;
  Tensors on_host, on_gpu;
  int gpu = kHost;
  py::handle gpu_tensor, host_tensor;  // one of each, if there is any
  bool has_numbers = false;

  // `names`, unless it is None, has the keys of a list's items.
  Walk(py::handle root, py::handle names, bool writes)
      : writes_(writes), grad_mode_(writes && ask(torch.is_grad_enabled)) {
    if (is_sequence(root)) {
      const size_t size = PySequence_Fast_GET_SIZE(root.ptr());
      decline_unless(names.is_none() || (is_sequence(names) && py::len(names) == size));
      outline.nodes.reserve(size), outline.sizes.reserve(2 * size), alive_.reserve(size);
      seen_.insert(root.ptr());
      visit_items(root, -1, 0, names);
      if (is_flat_ && size > 0 && is_plain_tensor(PySequence_Fast_GET_ITEM(root.ptr(), 0)))
        outline.checked = size;
    } else {
      decline_unless(names.is_none());
      visit(root, add_node(-1, -1, {}), 0);
      if (is_plain_tensor(root)) outline.checked = 1;
    }
    on_host.decline_overlap(), on_gpu.decline_overlap();
  }

  py::handle tensor_at(int place) const {
    return std::lower_bound(alive_.begin(), alive_.end(), place,
                            [](const auto& each, int wanted) { return each.first < wanted; })
        ->second;
  }

  void bump_versions() const {
    py::tuple all(alive_.size());
    for (size_t i = 0; i < alive_.size(); ++i) all[i] = alive_[i].second;
    invoke(torch.increment_version, all);
  }

 private:
  static constexpr int kDeepest = 64;

  int add_node(int parent, int place, py::handle key) {
    decline_unless(outline.nodes.size() < INT32_MAX / kMaxViewDims);
    outline.nodes.push_back({share(key), parent, place});
    return outline.nodes.size() - 1;
  }

  void visit(py::handle item, int node, int depth) {
    if (is_plain_tensor(item)) return add_tensor(item, node);
    PyObject* const object = item.ptr();
    if (item.is_none()) return;
    is_flat_ = false;
    if (PyUnicode_CheckExact(object) || PyLong_CheckExact(object) || PyBool_Check(object)) return;
    if (PyFloat_CheckExact(object)) {
      decline_unless(is_finite(PyFloat_AS_DOUBLE(object)));
      return has_numbers = true, void(++outline.checked);
    }
    decline_unless(depth < kDeepest);
    if (!seen_.insert(object).second) return;
    if (is_sequence(item)) return visit_items(item, node, depth + 1, Py_None);
    if (PyDict_CheckExact(object))
      return for_each_entry(item, [&](py::handle key, py::handle value) {
        visit(value, add_node(node, 0, key), depth + 1);
      });
    if (PyODict_CheckExact(object)) return for_each_ordered(item, node, depth + 1);
    if (PyDictValues_Check(object) || PyDictItems_Check(object))
      return visit_items(temporaries_.emplace_back(own(PySequence_List(object))), node, depth + 1,
                         Py_None);
    decline_unless(!writes_ &&
                   PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(torch.Module.ptr())));
    for (const char* method : {"named_parameters", "named_buffers"})
      decline_unless(py::type::handle_of(item).attr(method).is(torch.Module.attr(method)));
    for (PyObject* table : {NG_NAME("_parameters"), NG_NAME("_buffers")}) {
      std::unordered_set<PyObject*> met;
      visit_module(item, table, node, depth + 1, met);
    }
  }

  void visit_items(py::handle items, int parent, int depth, py::handle names) {
    for (int place = 0; place < PySequence_Fast_GET_SIZE(items.ptr()); ++place) {
      PyObject *item = PySequence_Fast_GET_ITEM(items.ptr(), place), *key = nullptr;
      if (!names.is_none()) {
        key = PySequence_Fast_GET_ITEM(names.ptr(), place);
      } else if (PyTuple_CheckExact(item) && PyTuple_GET_SIZE(item) == 2 &&
                 PyUnicode_Check(PyTuple_GET_ITEM(item, 0))) {
        is_flat_ = false;  // as from `named_parameters()`
        key = PyTuple_GET_ITEM(item, 0), item = PyTuple_GET_ITEM(item, 1);
      }
      visit(share(item), add_node(parent, place, key), depth);
    }
  }

  template <class Body>
  static void for_each_entry(py::handle table, Body&& body) {
    decline_unless(PyDict_Check(table.ptr()));
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(table.ptr(), &position, &key, &value);)
      body(share(key), share(value));
  }

  // Its order need not be that of the dict underneath.
  void for_each_ordered(py::handle table, int parent, int depth) {
    for (const py::handle key : table)
      visit(py::object(table[key]), add_node(parent, 0, key), depth);
  }

  // Each submodule and each tensor once, as `named_parameters` and `named_buffers` give them.
  void visit_module(py::handle module, PyObject* table, int node, int depth,
                    std::unordered_set<PyObject*>& met) {
    decline_unless(depth < kDeepest);
    for_each_entry(attribute(module, table), [&](py::handle key, py::handle tensor) {
      if (tensor.is_none() || !met.insert(tensor.ptr()).second) return;
      const int own = add_node(node, 0, key);
      add_tensor(tensor, own);
      if (table != NG_NAME("_parameters")) return;
      if (const py::object gradient = attribute(tensor, NG_NAME("grad")); !gradient.is_none())
        add_tensor(gradient, add_node(own, 0, NG_NAME("grad")));
    });
    for_each_entry(attribute(module, NG_NAME("_modules")), [&](py::handle key, py::handle child) {
      if (!child.is_none() && met.insert(child.ptr()).second)
        visit_module(child, table, add_node(node, 0, key), depth + 1, met);
    });
  }

  void add_tensor(py::handle tensor, int place) {
    const View view = raw_view(tensor);
    if (view.device == kHost) {
      host_tensor = tensor;
    } else {
      decline_unless(gpu == kHost || gpu == view.device);
      gpu = view.device, gpu_tensor = tensor;
    }
    alive_.emplace_back(place, share(tensor));
    if (!is_float(view.dtype)) return;
    ++outline.checked;
    if (view.count == 0) return;
    outline.note_layout(place, view);
    // A negated view would swap the signs of the infinities. torch makes one only of imaginary
    // parts, which are strided, so the common tensor is spared the question.
    if (view.device != kHost && (view.count == 1 || !view.is_contiguous()))
      decline_unless(!is_negated(tensor));
    Tensors& tensors = view.device == kHost ? on_host : on_gpu;
    if (tensors.empty()) tensors.reserve(outline.nodes.capacity());
    writes_ ? tensors.add_for_writing(tensor, view, place, grad_mode_)
            : tensors.add(view, place, true);
  }

  const bool writes_, grad_mode_;
  bool is_flat_ = true;
  std::unordered_set<PyObject*> seen_;
  std::vector<py::object> temporaries_;
  std::vector<std::pair<int, py::object>> alive_;  // while the GIL is released
};

}  // namespace numguard::bindings
