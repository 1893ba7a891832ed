"""What the name of a file or folder says about it."""

from __future__ import annotations

import re

_PACKED = r"(\.tar)?(\.(gz|tgz|bz2|xz|zst|zstd|lz4|zip|7z))?"
_WORDS = r"model|weights|checkpoint|ckpt|chkpnt|optim|scheduler|state_dict"
_PROMISES = re.compile(
    rf"(\.(pt|pth|ckpt|safetensors|npy|npz|ply)|({_WORDS}).*\.bin){_PACKED}$", re.IGNORECASE
)
_SUGGESTS = re.compile(
    rf"({_WORDS}|epoch|step|iter|last|best|final)[^.]*(\.(bin|pkl|pickle|state|\d+))?{_PACKED}$",
    re.IGNORECASE,
)
_PICKLED_STATE = re.compile(rf"({_WORDS}|sampler|rng).*\.(pkl|pickle|bin)$|^\d+\.(tar|state)$")
_OTHER_WEIGHTS = re.compile(
    r"\.(gguf|onnx|keras|splat|spz|pt2)$|(model|weights).*\.(h5|hdf5|msgpack|joblib)$"
)
# What trainers write beside the weights, to resume from.
_COMPANION = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl)"
    r"|trainer_state\.json|training_args\.bin"
)
SHARD = re.compile(r"(\d+)-of-(\d+)")
RANK = re.compile(r"(?:rank|rng_state|random_states|consolidated)[._-]?(\d+)")
_ARRAYS = re.compile(r"\.(npy|npz|ply)$", re.IGNORECASE)


def promises_checkpoint(name: str) -> bool:
    """Whatever such a file holds, it is not passed over. macOS adds a `._` twin to each copy."""
    return bool(_PROMISES.search(name)) and not name.startswith("._")


def suggests_checkpoint(name: str) -> bool:
    """Such a file may be anything, but is not passed over if it is empty, packed or a pointer."""
    return bool(_SUGGESTS.search(name) or may_be_saved_state(name)) and not name.startswith(".")


def is_other_weights(name: str) -> bool:
    """Whether it names weights in a format that is not read."""
    return bool(_OTHER_WEIGHTS.search(name))


def is_companion(name: str) -> bool:
    return bool(_COMPANION.fullmatch(name))


def may_be_saved_state(name: str) -> bool:
    """Whether it is named like a file of weights or of other state, and not like plain arrays."""
    is_named_so = promises_checkpoint(name) or is_companion(name) or _PICKLED_STATE.search(name)
    return bool(is_named_so) and not (_ARRAYS.search(name) or name.startswith("."))
