"""What a name such as `finetune-epoch=3-val_loss=0.25-v1.ckpt` says about a file or a folder."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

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

# How far a run had come, as pairs of a unit and a number, in the order of `UNITS`.
Position = tuple[tuple[str, float], ...]
# A `save` is numbered as in `checkpoint-500`, and a bare `number` as in `model_500`.
UNITS = ("epoch", "step", "save", "number")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


OPTIMIZER_WORDS = _words("optim optimizer optimizers optimiser")
_STATE_WORDS = OPTIMIZER_WORDS | _words("rng scheduler schedulers sched scaler sampler")
_WHOLE_WORDS = _words(
    "model models weights checkpoint ckpt chkpnt snapshot net network params pytorch state states "
    "dict global"
)
_PART_WORDS = _STATE_WORDS | _words(
    "opt ema g d gen disc generator discriminator netg netd encoder decoder actor critic policy "
    "value target teacher student backbone head adapter diffusion trainer training args extra"
)
_OUTPUT_WORDS = _words(
    "pred preds predictions results metrics samples logits outputs log merged export exported"
)
_SCORE_WORDS = _words(
    "val valid validation train test eval loss acc accuracy score metric error err top f map iou "
    "miou dice auc psnr ssim fid wer cer bleu ppl reward mse mae rmse"
)
_SETTING_WORDS = _words("lr wd decay alpha beta gamma lambda dropout seed fold run trial split v")
_TAG_WORDS = _words("last latest best final")
_COPY_WORDS = _words("tmp temp part partial incomplete bak backup old orig copy")

_EXTENSIONS = re.compile(
    r"(\.(pt|pth|ckpt|safetensors|bin|pkl|pickle|np[yz]|ply|tar|gz|bz2|xz|zst|zip|json|state))+"
    r"(?=$|\.)|\.index(?=\.)"
)
# Numbers that say how a save is spread over files.
_LAYOUT = re.compile(
    rf"{SHARD.pattern}|(?<=rng_state)_\d+|(?<=random_states)_\d+|(?<=custom_checkpoint)_\d+"
    r"|((zero_pp_|mp_)?rank|world_size|consolidated|fsdp|fp|bf)[._-]?\d+"
)
_VERSION = re.compile(r"(-v\d+| \(\d+\))$")
_UNIT = r"(?P<epoch>epoch|(?<![a-z])ep)|(?P<step>step|iteration|iter|update|(?<![a-z])it)"
_AMOUNT = r"(?P<amount>\d+(,\d{3})*(\.\d+)?)(?P<times>[km](?![a-z]))?"
_STEP = re.compile(rf"({_UNIT}|(?P<save>checkpoint|ckpt|chkpnt))s?[._= -]?{_AMOUNT}")
_STEP_IN_FRONT = re.compile(rf"(?<![a-z\d.=]){_AMOUNT}[_-]?({_UNIT})s?(?![a-z])")
_DATE = re.compile(
    r"(?<!\d)20\d\d([_-]?)(0[1-9]|1[0-2])\1[0-3]\d([t_-]\d\d([_:-]?\d\d){1,2})?(?!\d)"
)
_TOKEN = re.compile(r"(?P<word>[^\W\d_]+)|\d+(?P<fraction>\.\d+(e[+-]?\d+)?|e-\d+)?(k(?![a-z]))?")
_TIMES = {"k": 1e3, "m": 1e6}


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


@dataclass(frozen=True)
class SaveName:
    """What a name says.

    Attributes:
        position: the steps that the name shows.
        tag: `last`, `best` and the like.
        parts: the words that say which part of a save it is, such as `optim` or `ema`.
        label: the other words and numbers, which tell one run from another.
        scores: the values of metrics.
        copy: what marks a second file for one name, such as `-v1` or `.tmp`.
        is_output: whether it is named like something computed from a checkpoint.
    """

    position: Position = ()
    tag: str = ""
    parts: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()
    copy: str = ""
    is_output: bool = False

    @property
    def has_step(self) -> bool:
        return any(unit != "number" for unit, _ in self.position)

    @property
    def label_words(self) -> tuple[str, ...]:
        return tuple(each for each in self.label if each.isalpha())

    @property
    def label_numbers(self) -> list[float]:
        return [float(each) for each in self.label if each.isdecimal()]

    @property
    def is_state(self) -> bool:
        """Whether it names something to resume from, other than weights."""
        return not _STATE_WORDS.isdisjoint(self.parts) and "model" not in self.parts

    @property
    def role(self) -> tuple[str, ...]:
        """The same for a file and for its counterpart in another save."""
        parts = ("optim" if each in OPTIMIZER_WORDS else each for each in self.parts)
        return (*self.label_words, *(each for each in parts if each not in _WHOLE_WORDS))


@functools.lru_cache(maxsize=1 << 12)
def read_name(name: str) -> SaveName:
    stem = _LAYOUT.sub("_", _EXTENSIONS.sub("", name.lower())).replace("random_state", "rng_state")
    copy = "".join(_VERSION.findall(stem))
    label = [found[0] for found in _DATE.finditer(stem)]
    stem, position = _take_steps(_DATE.sub("_", stem.removesuffix(copy)))
    tag, before, parts, scores, counters = "", "", [], [], []
    for found in _TOKEN.finditer(stem):
        token = found[0]
        is_twin = before in _PART_WORDS and _is_one_of_twins(found, bool(position))
        if token in _TAG_WORDS:
            tag = token
        elif token in _COPY_WORDS:
            copy += token
        elif token in _WHOLE_WORDS or token in _PART_WORDS or is_twin:
            parts.append(token)
        elif found["word"]:
            if token not in _SCORE_WORDS:
                label.append(token)
        elif before in _SCORE_WORDS or (found["fraction"] and before not in _SETTING_WORDS):
            scores.append(token)
        else:
            label.append(token)
            if not found["fraction"] and _counts_saves(token, before):
                counters.append(token)
        before = before if is_twin else token
    if len(counters) == 1 and not position and tag != "best":
        label.remove(counters[0])
        position = (("number", float(counters[0].replace("k", "e3"))),)
    is_output = not _OUTPUT_WORDS.isdisjoint(label)
    return SaveName(position, tag, tuple(parts), tuple(label), tuple(scores), copy, is_output)


def _take_steps(stem: str) -> tuple[str, Position]:
    steps: dict[str, float] = {}

    def take(found: re.Match[str]) -> str:
        unit = next(each for each in UNITS if found.groupdict().get(each))
        amount = float(found["amount"].replace(",", "")) * _TIMES.get(found["times"], 1)
        if unit == "save" and not amount.is_integer():
            return found[0]  # a score, as in `ckpt_0.93`
        steps.setdefault(unit, amount)
        return "_"

    stem = _STEP_IN_FRONT.sub(take, _STEP.sub(take, stem))
    return stem, tuple((unit, steps[unit]) for unit in UNITS if unit in steps)


def _is_one_of_twins(token: re.Match[str], has_step: bool) -> bool:
    """As in `net_G_A` and `critic2_100`. In `G2` alone, the number counts the saves."""
    stem = token.string
    if token[0].isalpha():
        return len(token[0]) == 1
    is_attached = len(token[0]) == 1 and stem[token.start() - 1].isalpha()
    return is_attached and (has_step or len(re.findall(r"\d+", stem)) > 1)


def _counts_saves(number: str, before: str) -> bool:
    """As in `model_100`, `100_net` and `splats_000100`, but not `resnet50` or `seed_7`."""
    is_padded = len(number) > 2 and number.startswith("0") and before not in _SETTING_WORDS
    return is_padded or not before or before in _WHOLE_WORDS or before in _PART_WORDS
