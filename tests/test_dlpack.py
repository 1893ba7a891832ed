"""The extension declares DLPack's structs itself, so hold them against torch's header."""

import subprocess
from pathlib import Path

import pytest
import torch

FIELDS = {
    ("Tensor", "DLTensor"): {
        "data": "data",
        "device_type": "device.device_type",
        "device_id": "device.device_id",
        "ndim": "ndim",
        "code": "dtype.code",
        "bits": "dtype.bits",
        "lanes": "dtype.lanes",
        "shape": "shape",
        "strides": "strides",
        "byte_offset": "byte_offset",
    },
    ("ExchangeTable", "DLPackExchangeAPI"): {
        "major_version": "header.version.major",
        "describe": "dltensor_from_py_object_no_sync",
        "current_stream": "current_work_stream",
    },
}
CODES = {
    "kCpu": "kDLCPU",
    "kCuda": "kDLCUDA",
    "kCudaHost": "kDLCUDAHost",
    "kInt": "kDLInt",
    "kUInt": "kDLUInt",
    "kFloat": "kDLFloat",
    "kBFloat": "kDLBfloat",
    "kComplex": "kDLComplex",
    "kBool": "kDLBool",
    "kE4M3": "kDLFloat8_e4m3fn",
    "kE4M3NoNegativeZero": "kDLFloat8_e4m3fnuz",
    "kE5M2": "kDLFloat8_e5m2",
    "kE5M2NoNegativeZero": "kDLFloat8_e5m2fnuz",
    "kE8M0": "kDLFloat8_e8m0fnu",
}


@pytest.mark.torch_from(2, 10)
def test_layout_equals_torchs_header():
    claims = [f"int({ours}) == int({theirs})" for ours, theirs in CODES.items()]
    for (ours, theirs), fields in FIELDS.items():
        claims.append(f"sizeof({ours}) == sizeof({theirs})")
        claims += [f"offsetof({ours}, {a}) == offsetof({theirs}, {b})" for a, b in fields.items()]
    source = '#include <ATen/dlpack.h>\n#include "bindings/dlpack.h"\n'
    source += "using namespace numguard::dlpack;\n"
    source += "".join(f"static_assert({claim});\n" for claim in claims)
    includes = [
        f"-I{Path(torch.__file__).parent / 'include'}",
        f"-I{Path(__file__).parents[1] / 'csrc'}",
    ]
    result = subprocess.run(
        ["c++", "-std=c++17", "-fsyntax-only", "-xc++", *includes, "-"],
        input=source,
        text=True,
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr
