"""Every lens: what takes a ray to the image plane, and back.

A ray's largest coordinate is about 1, or its z is 1 if the lens is not wide.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numguard.reference import distortion as distortions
from numguard.reference.distortion import Distortion, Numbers
from numguard.reference.trigonometry import angle_ratio, turn

Ray = tuple[Tensor, Tensor, Tensor]
COEFFICIENTS = 14  # to which all are padded


class Image(NamedTuple):
    x: Tensor
    y: Tensor
    folded: Tensor
    in_range: Any = True
    smooth: Any = True


class Lens:
    is_wide = True
    distortion: Distortion | None = None  # if it has one, it needs a fold limit and a search

    def __init__(self, model: str, *widths: int) -> None:
        self.model, self.widths = model, widths

    def image(self, ray: Ray, k: Numbers, limit: Any) -> Image:
        raise NotImplementedError

    def ray(self, x: Tensor, y: Tensor, k: Numbers, state: Any) -> tuple[Ray, Tensor]:
        """A ray that is bent onto the point, and where there is one. `state` is of a search."""
        raise NotImplementedError


class Perspective(Lens):
    is_wide = False
    distortion: Distortion

    def __init__(self, distortion: Distortion, model: str, *widths: int) -> None:
        super().__init__(model, *widths)
        self.distortion = distortion

    def image(self, ray: Ray, k: Numbers, limit: Any) -> Image:
        x, y, _ = ray
        bent_x, bent_y, in_range = self.distortion.bend(x, y, k)
        return Image(bent_x, bent_y, x * x + y * y > limit, in_range)

    def ray(self, x: Tensor, y: Tensor, k: Numbers, state: Any) -> tuple[Ray, Tensor]:
        x, y = distortions.undone(self.distortion, x, y, k, state)
        return (x, y, torch.ones_like(x)), state[..., -1] > 0


class Equidistant(Perspective):
    is_wide = True

    def image(self, ray: Ray, k: Numbers, limit: Any) -> Image:
        x, y, z = ray
        ratio = angle_ratio(x * x + y * y, z)
        found = super().image((x * ratio, y * ratio, z), k, limit)
        return Image(found.x, found.y, found.folded | _is_behind(x * x + y * y, z), found.in_range)

    def ray(self, x: Tensor, y: Tensor, k: Numbers, state: Any) -> tuple[Ray, Tensor]:
        (x, y, _), found = super().ray(x, y, k, state)
        cosine, sinc = turn(x * x + y * y)
        return (x * sinc, y * sinc, cosine), found


class FieldOfView(Lens):
    def image(self, ray: Ray, k: Numbers, limit: Any) -> Image:
        (x, y, z), gain = ray, self._gain(k[0])
        r2 = (x * x + y * y) * (gain * k[0]).square()
        scale = gain * angle_ratio(r2, z)
        return Image(x * scale, y * scale, _is_behind(r2, z))

    def ray(self, x: Tensor, y: Tensor, k: Numbers, state: Any) -> tuple[Ray, Tensor]:
        square = (x * x + y * y) * k[0] * k[0]
        cosine, sinc = turn(square)
        scale = sinc / self._gain(k[0])
        return (x * scale, y * scale, cosine), square < math.pi**2

    def _gain(self, omega: Tensor) -> Tensor:
        """2 tan(omega / 2) / omega."""
        cosine, sinc = turn(omega * omega / 4)
        return sinc / cosine


class Division(Lens):
    def image(self, ray: Ray, k: Numbers, limit: Any) -> Image:
        x, y, z = ray
        r2, ahead = x * x + y * y, z >= 0
        root = (z * z - 4 * k[0] * r2).sqrt()
        scale = torch.where(ahead, 2.0, z - root) / torch.where(ahead, z + root, 2 * k[0] * r2)
        return Image(x * scale, y * scale, ~((root > 0) & (scale > 0)))

    def ray(self, x: Tensor, y: Tensor, k: Numbers, state: Any) -> tuple[Ray, Tensor]:
        lift = k[0] * (x * x + y * y)
        return (x, y, 1 + lift), lift < 1


class Unified(Lens):
    def image(self, ray: Ray, k: Numbers, limit: Any) -> Image:
        (x, y, z), alpha = ray, k[0]
        distance = (k[1] * (x * x + y * y) + z * z).sqrt()
        below = alpha * distance + (1 - alpha) * z
        return Image(
            x / below, y / below, ~((below > 0) & (alpha * z + (1 - alpha) * distance > 0))
        )

    def ray(self, x: Tensor, y: Tensor, k: Numbers, state: Any) -> tuple[Ray, Tensor]:
        alpha, s = k[0], k[1] * (x * x + y * y)
        room = 1 - (2 * alpha - 1) * s
        return (x, y, (1 - alpha * alpha * s) / (alpha * room.sqrt() + (1 - alpha))), room > 0


class Equirectangular(Lens):
    def image(self, ray: Ray, k: Numbers, limit: Any) -> Image:
        x, y, z = ray
        smooth = x * x + z * z > 0
        x, z = torch.where(smooth, x, 0.0), torch.where(smooth, z, 1.0)
        latitude = torch.atan2(y, (x * x + z * z).sqrt())
        latitude = torch.where(smooth, latitude, y.detach().sign() * (math.pi / 2))
        return Image(torch.atan2(x, z), latitude, torch.zeros_like(smooth), smooth=smooth)

    def ray(self, x: Tensor, y: Tensor, k: Numbers, state: Any) -> tuple[Ray, Tensor]:
        # The edge of an image may round to just past the pole or the seam.
        margin = 1 + 4 * torch.finfo(x.dtype).eps
        inside = (x.abs() <= math.pi * margin) & (y.abs() <= math.pi / 2 * margin)
        return (y.cos() * x.sin(), y.sin(), y.cos() * x.cos()), inside


def _is_behind(r2: Tensor, z: Tensor) -> Tensor:
    """Straight behind, a ray has no side of the image to go to."""
    return (r2 <= z * z * 2.0**-60) & (z <= 0)


# In the order of `kLensModels` in csrc/core/lens.h.
LENSES = (
    Perspective(distortions.RATIONAL, "pinhole", 4, 5, 8),
    Equidistant(distortions.FOUR_RADIAL, "fisheye", 0, 4),
    Perspective(distortions.TILTED, "pinhole", 12, 14),
    Equidistant(distortions.THIN_PRISM, "thin_prism_fisheye", 8),
    Equidistant(distortions.SIX_TWO_FOUR, "fisheye624", 12),
    FieldOfView("fov", 1),
    Division("division", 1),
    Unified("eucm", 2),
    Equirectangular("equirectangular", 0),
)
# The numbers of coefficients that each model takes. A pinhole with none has no lens.
WIDTHS = {
    each.model: tuple(width for lens in LENSES if lens.model == each.model for width in lens.widths)
    for each in LENSES
}
WIDTHS["pinhole"] = 0, *WIDTHS["pinhole"]
PLACES = {(lens.model, width): place for place, lens in enumerate(LENSES) for width in lens.widths}
