"""The small frozen parameters of a model, which its forward pass may write as it does buffers."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from numguard._torch import for_training as internals
from numguard._trees import NamePatterns
from numguard.training.guard.good_copies import Buffer, copyable_values, take_as_good

MOST_BYTES, MOST_TENSORS = 4 * 2**20, 64  # for all together
_STEPS_BETWEEN_SEARCHES = 100  # only a search finds a parameter that was added
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_requires_grad = operator.attrgetter("requires_grad")


class FrozenParameters:
    """Chooses those that a `BufferKeeper` keeps, and sees that none is an optimizer's to move.

    Attributes:
        kept: the chosen ones. The list is replaced when the choice changes.
    """

    def __init__(self, model: nn.Module, ignore: NamePatterns) -> None:
        self._model, self._ignore = model, ignore
        self.kept: list[Buffer] = []
        # Those that were seen in training, and for each whether that was after being kept.
        self._trained = WeakIdKeyDictionary()
        self._trainable: list[Tensor] = []
        self._with_gradient: list[Tensor] = []  # frozen, but an optimizer would still step them
        self._writes: dict[Buffer, int] = {}  # of the kept ones that were once trained
        self._steps_to_search, self._none_newly_frozen = 0, False

    def has_same_flags(self) -> bool:
        """Whether none has been frozen or unfrozen since the last search."""
        # These may be a thousand, so they are read once a step.
        self._none_newly_frozen = self._none_newly_frozen or all(
            map(_requires_grad, self._trainable)
        )
        return (
            self._none_newly_frozen
            and not any(_is_trained(each.live) for each in self.kept)
            and all(each.grad is not None for each in self._with_gradient)
        )

    def follow(self) -> bool:
        """Choose anew if anything has changed. Returns whether the choice has."""
        self._steps_to_search -= 1
        is_same = self._steps_to_search > 0 and self.has_same_flags()
        self._none_newly_frozen = False
        if is_same and all(each.held() is each.live for each in self.kept):
            return False
        self._steps_to_search, before = _STEPS_BETWEEN_SEARCHES, self.kept
        known = {(id(each.module), each.key, id(each.live)): each for each in before}
        self._trained.update({each.live: True for each in before if _is_trained(each.live)})
        chosen = [known.get((id(x.module), x.key, id(x.live)), x) for x in self._choose()]
        if chosen != before:
            self.kept = chosen
            self._writes = {x: self._writes.get(x, -1) for x in chosen if x.live in self._trained}
        return self.kept is not before

    def copy(self) -> list[Buffer]:
        """When a step begins, so that a skip keeps all earlier writes, even those through `.data`.

        Returns the ones that were copied.
        """
        ready = [each for each in self.kept if each.held() is each.live and each.same_layout]
        if pairs := [(each.good, each.live) for each in ready if each.good is not None]:
            internals.copy_all(*zip(*pairs, strict=True))
        self.note_writes()
        return ready

    def note_writes(self) -> None:
        self._writes = {each: internals.write_count(each.live) for each in self._writes}

    def keep_possible_steps(self) -> None:
        """One that was once trained may have been unfrozen, stepped and frozen again, unseen."""
        for each, writes in self._writes.items():
            if internals.write_count(each.live) != writes:
                take_as_good(each, each.live, each.live)

    def _choose(self) -> list[Buffer]:
        """All if they fit. If not, none of torch's layers, which write nothing, and norms last."""
        found = list(self._search())
        if len(found) > MOST_TENSORS or sum(each.live.nbytes for each in found) > MOST_BYTES:
            found = [each for each in found if not _is_plain_layer(each.module)]
        found.sort(key=lambda x: (x.live.ndim == 1 and x.key in ("weight", "bias"), x.live.nbytes))
        chosen: list[Buffer] = []
        room = MOST_BYTES
        for each in found:
            if each.live.nbytes <= room and len(chosen) < MOST_TENSORS:
                chosen.append(each)
                room -= each.live.nbytes
        return chosen

    def _search(self) -> Iterator[Buffer]:
        self._trainable, self._with_gradient, seen = [], [], set()
        places = [
            (prefix, module, key, tensor)
            for prefix, module in self._model.named_modules()
            for key, tensor in internals.own_parameters(module).items()
            if tensor is not None
        ]
        # On another device than the gradients, one would slow every step down.
        device = next((each.device for *_, each in places if each.requires_grad), None)
        for prefix, module, key, tensor in places:
            if id(tensor) in seen or not _is_plain(tensor) or self._trained.get(tensor):
                continue
            seen.add(id(tensor))
            if _is_trained(tensor):
                if tensor.nbytes <= MOST_BYTES:
                    self._trained[tensor] = False
                    watched = self._trainable if tensor.requires_grad else self._with_gradient
                    watched.append(tensor)
            elif device in (None, tensor.device):
                name = f"{prefix}.{key}".removeprefix(".")
                if name not in self._ignore:
                    yield Buffer(module, key, name, tensor, tensor, is_parameter=True)


def _is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad or tensor.grad is not None


def _is_plain(tensor: Tensor) -> bool:
    return (
        copyable_values(tensor) is tensor
        and tensor.is_leaf
        and tensor.is_contiguous()
        and (tensor.dtype in _FLOATS or not (tensor.is_floating_point() or tensor.is_complex()))
        and not (tensor.is_inference() or internals.is_gathered_on_use(tensor))
    )


def _is_plain_layer(module: nn.Module) -> bool:
    """An embedding is none, since it often serves as a codebook."""
    holders = nn.Embedding, nn.ParameterList, nn.ParameterDict, nn.Sequential, nn.ModuleDict
    is_torchs = type(module).__module__.startswith("torch.nn.") and type(module) is not nn.Module
    return is_torchs and not isinstance(module, holders)
