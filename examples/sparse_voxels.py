"""A sparse-voxel pipeline: voxelise, convolve over 27 neighbours, add twice, backpropagate."""

from __future__ import annotations

import torch
from torch import Tensor

import numguard

GRID, CHANNELS = 32, 8
NEIGHBOURS = torch.cartesian_prod(*[torch.arange(-1, 2)] * 3)


def voxelise(points: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Sums the features in each occupied cell. Points that are NaN or outside are left out."""
    cells, inside = numguard.to_index(points * GRID, GRID, on_bad="fill", return_mask=True)
    coords = cells[inside.all(1)].unique(dim=0)
    rows = numguard.CoordinateMap(coords).lookup(cells, on_bad="fill")
    sums = features.new_zeros(len(coords), CHANNELS)
    return coords, numguard.safe_index_add_(sums, 0, rows, features, padding_idx=-1)


def convolve(
    voxels: numguard.CoordinateMap, coords: Tensor, features: Tensor, weight: Tensor
) -> Tensor:
    around = voxels.gather(
        features, coords[:, None] + NEIGHBOURS, on_bad="fill", name="empty neighbours"
    )
    return around.flatten(1) @ weight


def main() -> None:
    torch.manual_seed(0)
    points = torch.nn.functional.normalize(torch.randn(5000, 3)) * 0.4 + 0.5
    points[7] = torch.nan  # a pixel without depth
    colours = torch.randn(len(points), CHANNELS, requires_grad=True)
    weight = torch.randn(27 * CHANNELS, CHANNELS, requires_grad=True)

    coords, features = voxelise(points, colours)
    voxels = numguard.CoordinateMap(coords)
    features = convolve(voxels, coords, features, weight)
    for shift in ([1, 0, 0], [0, 1, 0]):
        coords, features = numguard.sparse_add(
            coords, features, coords + torch.tensor(shift), features
        )
    features.square().mean().backward()
    print(
        f"{len(voxels)} voxels grew to {len(coords)}; gradients: "
        f"{numguard.check_finite_([colours.grad, weight.grad])}"
    )
    print(numguard.events())

    print("\nThe map still describes the voxels from before the additions:")
    for stale_use in (
        lambda: convolve(voxels, coords, features, weight),
        lambda: voxels.lookup(coords),
    ):
        try:
            stale_use()
        except (ValueError, numguard.IndexOutOfBoundsError) as error:
            print(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
