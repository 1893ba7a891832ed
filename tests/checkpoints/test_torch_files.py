import argparse
import collections
import dataclasses
import io
import pickle
import struct
import sys
import tarfile
import types
import zipfile

import numpy as np
import pytest
import torch

from numguard._torch.versions import dtype_named
from numguard.checkpoints import check_file
from tests.checkpoints.samples import INF, NAN, faults, network, note_kinds, rewrite_zip, spoiled

FLOATS = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.complex64,
    torch.complex128,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    *filter(None, [dtype_named("float8_e8m0fnu")]),
]
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Tagged(torch.Tensor):
    pass


class TwoTensor(torch.Tensor):
    """Like `DTensor`, it has no storage of its own."""

    def __new__(cls, a, b):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, a.shape)
        wrapper.a, wrapper.b = a, b
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


class AttributeDict(dict):
    pass


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_float_dtype(check, dtype):
    report = check({"good": torch.ones(5).to(dtype), "bad": spoiled(dtype)})
    assert faults(report) == {"bad": (1, 2)}
    assert f"torch.{report.faults[0].values.dtype}" == str(dtype)


def test_integers_with_the_bits_of_a_nan_are_not_scanned(check):
    bits = torch.full((4,), -1, dtype=torch.int32)
    unsigned = torch.uint32 if torch.__version__ >= "2.5" else torch.uint8  # what it can save
    report = check([bits, bits.clone().view(unsigned), bits > 0, torch.empty(0, 3)])
    assert (report.status, report.tensors, report.bytes_scanned) == ("clean", 4, 0)


@pytest.mark.parametrize("protocol", range(1, pickle.HIGHEST_PROTOCOL + 1))
def test_names_lead_through_every_kind_of_container(check, protocol):
    content = {
        "model": collections.OrderedDict({"fc.weight": spoiled()}),
        "rays": [1, (2.0, spoiled())],
        "args": argparse.Namespace(mean=spoiled(), lr=0.1, device=torch.device("cuda", 3)),
        "by_step": {7: spoiled(), (1, "a"): spoiled(), None: spoiled()},
        "pair": Pair(0, spoiled()),
        "queue": collections.deque([spoiled()]),
        "lists": collections.defaultdict(list, a=[spoiled()]),
        "set": {spoiled()},
        "subclass": AttributeDict(x=spoiled()),
        "array": spoiled().numpy(),
        "keyed": {spoiled(): 1},
    }
    names = [
        "model.fc.weight",
        "rays[1][1]",
        "args.mean",
        "by_step[7]",
        "by_step[1, 'a']",
        "by_step[None]",
        "pair[1]" if protocol > 1 else "pair[2][1]",
        "queue[0]",
        "lists.a[0]",
        "set[0]",
        "subclass.x" if protocol > 1 else "subclass[2].x",
        "array",
        "keyed.keys[0]",
    ]
    assert list(faults(check(content, pickle_protocol=protocol))) == names


def test_slots_bare_tensors_and_bare_storages(check):
    assert faults(check({"s": Slotted(spoiled())})) == {"s.value": (1, 2)}
    assert faults(check(spoiled())) == {"(root)": (1, 2)}
    assert faults(check([spoiled()._typed_storage()])) == {"[0]": (6,)}


def test_a_whole_module_has_state_dict_names(check):
    model = network()
    model[2].weight.data[1, 3] = NAN
    model[1].running_var[2] = INF
    assert faults(check(model)) == {"1.running_var": (2,), "2.weight": (1, 3)}


def test_only_the_elements_of_a_view_count(check):
    base = spoiled()
    report = check({"row": base[0], "transposed": base.t(), "expanded": base[1].expand(10**12, 4)})
    assert faults(report) == {"transposed": (2, 1), "expanded": (0, 2)}
    assert report.faults[1].values.nan == 10**12


def test_tied_weights_are_read_once_and_named_twice(check):
    weight = spoiled()
    report = check({"embed": weight.detach(), "head": weight.detach()})
    assert (list(faults(report)), report.bytes_scanned) == (["embed", "head"], weight.nbytes)


def test_lazy_signs_are_applied(check):
    negated, conjugated = torch.tensor([1, INF]), torch.tensor([complex(1, INF)])
    report = check([torch._neg_view(negated), conjugated.conj()])
    assert [(f.values.posinf, f.values.neginf) for f in report.faults] == [(0, 1), (0, 1)]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_sparse_nested_quantized_and_subclassed_tensors(check):
    tagged, parameter = torch.ones(2).as_subclass(Tagged), torch.nn.Parameter(spoiled())
    tagged.scale, parameter.extra = spoiled(), spoiled()
    scales, zeros = torch.tensor([1.0, NAN]), torch.zeros(2)
    content = {
        "coo": spoiled().to_sparse(),
        "csr": spoiled().to_sparse_csr(),
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.tensor([NAN])]),
        "quantized": torch.quantize_per_channel(torch.ones(2, 2), scales, zeros, 0, torch.quint8),
        "tagged": tagged,
        "parameter": parameter,
    }
    assert faults(check(content)) == {
        "coo.values": (6,),
        "csr.values": (6,),
        "nested.values": (2,),
        "quantized.scale": (1,),
        "tagged.scale": (1, 2),
        "parameter": (1, 2),
        "parameter.extra": (1, 2),
    }


def test_a_wrapper_subclass_is_checked_through_its_attributes(check):
    report = check({"w": TwoTensor(torch.ones(3, 4), spoiled())})
    assert faults(report) == {"w.b": (1, 2)}


def test_a_jagged_tensor(check):
    jagged = torch.nested.nested_tensor([torch.tensor([1, NAN])], layout=torch.jagged)
    assert list(faults(check(jagged)).values()) == [(1,)]


def test_what_cannot_be_checked_is_noted(check):
    vast = torch.ones(2**21).as_strided((2**20, 2**20), (1, 1))
    report = check({"meta": torch.empty(3, device="meta"), "vast": vast})
    assert note_kinds(report) == {"meta": "unchecked", "vast": "unchecked"}


def test_a_dtype_from_a_later_torch_is_noted(save):
    path = save({"w": spoiled(torch.float8_e5m2)})
    rewrite_zip(path, lambda _, data: data.replace(b"float8_e5m2", b"float7_e5m1"))
    assert note_kinds(check_file(path)) == {"w": "unchecked"}


def test_a_file_with_cuda_storages(check, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    report = check({"w": spoiled()})
    with open(report.path, "rb") as file:
        assert b"cuda:7" in file.read()
    assert faults(report) == {"w": (1, 2)}


def test_a_class_that_is_not_installed(save, monkeypatch):
    module = types.ModuleType("gone")
    module.Config = type("Config", (), {"__module__": "gone"})
    config = module.Config()
    config.mean, config.myself = spoiled(), config
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone", module)
        path = save({"config": config}, "model_best.pth.tar")
    report = check_file(path)
    assert faults(report) == {"config.mean": (1, 2)}
    assert "gone.Config" in report.notes[0].message


def test_a_big_endian_archive(save):
    values = torch.tensor([1.0, 2.0, INF])
    path = save([values, values.to(torch.bfloat16), values.to(torch.complex64)])
    widths = {"data/0": "u4", "data/1": "u2", "data/2": "u4"}

    def swap(record, data):
        if record in widths:
            return np.frombuffer(data, widths[record]).byteswap().tobytes()
        return b"big" if record == "byteorder" else data

    assert torch.equal(torch.load(rewrite_zip(path, swap))[0], values)
    assert faults(check_file(path)) == {"[0]": (2,), "[1]": (2,), "[2]": (2,)}


def test_an_archive_that_was_zipped_again(save):
    path = save({"a": spoiled(), "history": [1.5] * 20_000, "b": spoiled().t()})
    rewrite_zip(path, lambda _, data: data, zipfile.ZIP_DEFLATED)
    assert faults(check_file(path)) == {"a": (1, 2), "b": (2, 1)}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript(tmp_path):
    model, offset = network().eval(), torch.tensor([0.0, NAN])
    model[0].bias.data[1] = NAN
    model.register_forward_hook(lambda module, args, output: output + offset)
    traced = torch.jit.trace(model, torch.ones(2, 3), check_trace=False)
    torch.jit.save(traced, tmp_path / "traced.pt")
    assert faults(check_file(tmp_path / "traced.pt")) == {"0.bias": (1,), "constants[0]": (1,)}


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_bare_pickle(tmp_path, protocol):
    content = {"tensor": spoiled(), "array": spoiled().numpy()}
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(content, protocol))
    assert faults(check_file(tmp_path / "model.pkl")) == {"tensor": (1, 2), "array": (1, 2)}


def test_the_tar_format_with_a_python_2_pickle(tmp_path):
    def dumps(*objects):
        return b"".join(pickle.dumps(each, 2) for each in objects)

    data = struct.pack("<q", 12) + spoiled().numpy().tobytes()
    members = {
        "sys_info": dumps({"protocol_version": 1000}),
        # OrderedDict([["w", Parameter(<object 30>)]]), with a byte string for the key.
        "pickle": b"\x80\x02ccollections\nOrderedDict\n]](U\x01w"
        b"ctorch.nn.parameter\nParameter\nU\x0230Q\x85Rea\x85R.",
        "tensors": dumps(1, (30, 20, None)) + struct.pack("<6q", 2, 2, 4, 4, 1, 0),
        "storages": dumps(1, (10, "cpu", torch.FloatStorage)) + data + dumps([(20, 10, 4, 8)]),
    }
    path = tmp_path / "resnet.pth"
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    assert torch.load(path, weights_only=False)["w"].isnan().nonzero().tolist() == [[0, 2]]
    assert faults(check_file(path)) == {"w": (0, 2)}
    path.write_bytes(path.read_bytes()[:2000])
    assert "cut off" in check_file(path).error
