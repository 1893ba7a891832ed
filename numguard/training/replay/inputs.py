"""What went into the model in a step, kept to be compared with what goes in in its replay."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from numguard._torch import for_tracing
from numguard._torch import for_training as internals
from numguard._trees import batch_leaves
from numguard.training.guard.good_copies import copyable_values

_MOST_BYTES, _MOST_LEAVES = 2**27, 2**14
_LEAVES = Tensor, np.ndarray, np.generic, int, float, str


class ModelInputs:
    """It keeps the tensors themselves and copies none, so it gives up on large inputs."""

    def __init__(self) -> None:
        self._leaves: list[tuple[Any, int]] | None = []  # each with its count of writes
        self._bytes = 0

    def note(self, arguments: Any) -> None:
        if self._leaves is None:
            return
        for _, leaf in batch_leaves(arguments, _LEAVES):
            if isinstance(leaf, Tensor):
                if for_tracing.unwrap(leaf) is not leaf:  # as under `vmap`, which it cannot outlive
                    return self.forget()
                self._bytes += leaf.numel() * leaf.element_size()
                self._leaves.append((leaf.detach(), internals.write_count(leaf)))
            else:
                self._leaves.append((leaf, 0))
        if self._bytes > _MOST_BYTES or len(self._leaves) > _MOST_LEAVES:
            self.forget()

    def forget(self) -> None:
        self._leaves = None

    def bits(self) -> list[Any] | None:
        """Something to compare with `==`, or None if the inputs are not known any more."""
        for leaf, writes in self._leaves or ():
            if isinstance(leaf, Tensor) and internals.write_count(leaf) != writes:
                return None
        bits = [bits_of(leaf) for leaf, _ in self._leaves or ()]
        return bits if bits and None not in bits else None


def bits_of(leaf: Any) -> Any:
    """None for a tensor that is not dense."""
    if not isinstance(leaf, Tensor):
        return np.shape(leaf), np.asarray(leaf).tobytes()
    if (values := copyable_values(leaf.detach())) is None:
        return None
    flat = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values).reshape(-1)
    return values.shape, flat.view(torch.uint8).numpy().tobytes()
