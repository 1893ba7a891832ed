"""`colmap_camera`."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np
import torch

from numguard.typing import ColmapCamera, Values

# By COLMAP's name, in the order of its numbers for them: numguard's model, how many focal lengths
# come before the principal point, how many coefficients follow it, and to how many they are padded.
_MODELS = {
    "SIMPLE_PINHOLE": ("pinhole", 1, 0, 0),
    "PINHOLE": ("pinhole", 2, 0, 0),
    "SIMPLE_RADIAL": ("pinhole", 1, 1, 4),
    "RADIAL": ("pinhole", 1, 2, 4),
    "OPENCV": ("pinhole", 2, 4, 4),
    "OPENCV_FISHEYE": ("fisheye", 2, 4, 4),
    "FULL_OPENCV": ("pinhole", 2, 8, 8),
    "FOV": ("fov", 2, 1, 1),
    "SIMPLE_RADIAL_FISHEYE": ("fisheye", 1, 1, 4),
    "RADIAL_FISHEYE": ("fisheye", 1, 2, 4),
    "THIN_PRISM_FISHEYE": ("thin_prism_fisheye", 2, 8, 8),
    "RAD_TAN_THIN_PRISM_FISHEYE": ("fisheye624", 2, 12, 12),
    "SIMPLE_DIVISION": ("division", 1, 1, 1),
    "DIVISION": ("division", 2, 1, 1),
    "SIMPLE_FISHEYE": ("fisheye", 1, 0, 0),
    "FISHEYE": ("fisheye", 2, 0, 0),
    "EUCM": ("eucm", 2, 2, 2),
    "EQUIRECTANGULAR": ("equirectangular", 0, 0, 0),  # its two numbers are the image's size
}


def colmap_camera(model_name: Any, params: Values) -> ColmapCamera:
    """A COLMAP camera as keyword arguments for `safe_project` and `safe_unproject`.

    Args:
        model_name: such as `"SIMPLE_RADIAL"`; or the model's number, or pycolmap's `camera.model`.
        params: in COLMAP's order, `(n,)`, or `(..., n)` for several cameras of one model. A tensor
            keeps its device and gets gradients.

    Returns:
        `camera`, `princpt` and `model`, and `distortion` if the model has any. Pixels are COLMAP's,
        so the centre of the first is (0.5, 0.5).

    Example:
        >>> camera = colmap_camera("SIMPLE_RADIAL", [500, 320, 240, 0.1])
        >>> safe_project(torch.tensor([0.5, 0.0, 1.0]), **camera)
        tensor([576.2500, 240.0000,   1.0000])
    """
    name = getattr(model_name, "name", model_name)
    if isinstance(name, (int, np.integer)) and 0 <= name < len(_MODELS):
        name = list(_MODELS)[name]
    if not isinstance(name, str) or name not in _MODELS:
        raise ValueError(
            f"colmap_camera: {name!r} is none of COLMAP's models, {', '.join(_MODELS)}"
        )
    model, focals, coefficients, width = _MODELS[name]
    values = params if isinstance(params, torch.Tensor) else np.asarray(params, dtype=np.float64)
    count = focals + 2 + coefficients
    if values.ndim == 0 or values.shape[-1] != count:
        raise ValueError(
            f"colmap_camera: {name} has {count} parameters, but params has shape "
            f"{tuple(values.shape)}"
        )
    numbers = [values[..., place] for place in range(count)]
    if focals:
        parts = {
            "camera": [numbers[0], numbers[focals - 1]],
            "princpt": numbers[focals : focals + 2],
        }
    else:
        focal = [numbers[0] / (2 * math.pi), numbers[1] / math.pi]
        parts = {"camera": focal, "princpt": [size / 2 for size in numbers]}
    if width:
        library: Any = torch if isinstance(values, torch.Tensor) else np
        zeros = [library.zeros_like(numbers[0])] * (width - coefficients)
        parts["distortion"] = numbers[focals + 2 :] + zeros
    joined = {argument: _joined(part) for argument, part in parts.items()}
    return cast(ColmapCamera, {"model": model} | joined)


def _joined(numbers: list[Any]) -> Any:
    if isinstance(numbers[0], torch.Tensor):
        return torch.stack(numbers, -1)
    # Plain numbers travel with a launch, where an array would be copied to the GPU.
    return np.stack(numbers, -1) if numbers[0].ndim else tuple(map(float, numbers))
