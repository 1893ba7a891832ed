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
_OTHER_WEIGHTS = re.compile(r"\.(gguf|onnx|keras|splat|spz)$|(model|weights).*\.(h5|hdf5|msgpack)$")
# What trainers write beside the weights, to resume from.
_COMPANION = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl)"
    r"|trainer_state\.json|training_args\.bin"
)
SHARD = re.compile(r"(\d+)-of-(\d+)")
_NOT_A_STEP = re.compile(
    rf"{SHARD.pattern}|(rank|world_size|rng_state|random_states|consolidated|fsdp|fp|bf)[._-]?\d+"
)
_STEP = re.compile(r"(?:checkpoint|ckpt|chkpnt|epoch|step|iter|iteration)s?[._=-]?(\d+)", re.I)
_TAG = re.compile(r"(?<![a-z])(last|latest|best|final)(?![a-z])", re.IGNORECASE)


def promises_checkpoint(name: str) -> bool:
    """Whatever such a file holds, it is not passed over. macOS adds a `._` twin to each copy."""
    return bool(_PROMISES.search(name)) and not name.startswith("._")


def suggests_checkpoint(name: str) -> bool:
    """Such a file may be anything, but is not passed over if it is empty, packed or a pointer."""
    return bool(_SUGGESTS.search(name)) and not name.startswith(".")


def is_other_weights(name: str) -> bool:
    """Whether it names weights in a format that is not read."""
    return bool(_OTHER_WEIGHTS.search(name))


def is_companion(name: str) -> bool:
    return bool(_COMPANION.fullmatch(name))


def steps_in(name: str) -> tuple[int, ...]:
    """The numbers that follow a word such as `step`."""
    return tuple(map(int, _STEP.findall(_NOT_A_STEP.sub("", name))))


def numbers_in(name: str) -> tuple[int, ...]:
    """Its steps, or else any numbers that do not count shards or ranks."""
    stem = _NOT_A_STEP.sub("", name)
    return steps_in(name) or tuple(map(int, re.findall(r"\d+", re.sub(r"\.[a-z]\w*$", "", stem))))


def tag_in(name: str) -> str:
    found = _TAG.search(name)
    return found[1] if found else ""
