"""Opening a guard that was pickled as its attributes, before guards had a stored format."""

from __future__ import annotations

from typing import Any

from numguard.optimizer_state.gathered import as_given
from numguard.training.guard.counters import Stored


def migrated(old: dict[str, Any]) -> dict[str, Any]:
    """What `StepGuard.__getstate__` gives for the same guard.

    A part has only the attributes that were ever set on it, so some are read with a default.
    """
    log, auditor, buffers = (vars(old[name]) for name in ("_log", "_auditor", "_buffers"))
    scale, spikes, rows = (old.get(name) for name in ("_scale", "_spikes", "_rows"))
    levels = spikes.levels if spikes else {}
    recent = list(log.get("recent", ()))
    return {
        "model": as_given(old["model"]),
        "optimizers": old["optimizers"],
        "options": {
            "scaler": scale and scale.scaler,
            "max_grad_norm": old["max_grad_norm"],
            "max_consecutive_skips": log["_limit"],
            "min_scale": vars(scale)["minimum"] if scale else old.get("_min_scale", 1.0),
            "allow_idle": old["_allow_idle"],
            "ignore": auditor["_ignore"].patterns,
            "process_group": old["_group"],
            "check_every": auditor["_every"],
            "defer": old["_defer"],
            "spikes": spikes and spikes._deviations,
            "rows": rows._patterns.patterns if rows else [],
            "max_skip_rate": log.get("max_rate"),
            "check_loss": old.get("_check_loss", True),
        },
        "state": Stored(old["_steps"], log["skipped"], max(log["runs"]), recent, levels).to_dict(),
        "good_buffers": {each.name: each.good for each in buffers["_buffers"].values()},
        "earlier_terms": list(old.get("_earlier_terms", ())),
        "incidents": old.get("incidents", []),
        "zeroed_rows": rows.zeroed if rows else 0,
        "loss_scale": log.get("loss_scale", 0.0),
        "error": old["_error"],
        "unread": old["_unread"],
    }
