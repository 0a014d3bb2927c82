"""What a run's metrics say about its health, in plain words."""

from collections.abc import Sequence

from simclr.reporting.metrics import Line

RECENT_LINES = 5
PATIENCE_STEPS = 100
AT_CHANCE = 0.98
COLLAPSED_RANK, COLLAPSED_SPREAD = 1.5, 0.01
STARVED = 0.3


def troubles(lines: Sequence[Line], reads_in_parallel: bool) -> dict[str, str]:
    """Return a warning for each kind of trouble that the metrics show.

    Data wait counts only if `reads_in_parallel`: a CPU without workers reads its own images.
    """
    found = {}
    recent = [line for line in lines if "loss" in line][-RECENT_LINES:]
    has_warmed_up = len(recent) == RECENT_LINES and _value(recent[-1], "step") >= PATIENCE_STEPS
    if has_warmed_up and all(
        _value(n, "loss") > AT_CHANCE * _value(n, "chance_loss") for n in recent
    ):
        found["chance"] = (
            "The loss stays at chance, so nothing is being learned. Try another optim.lr, first a "
            "lower one, and check with `simclr inspect` that the views show something."
        )
    if (
        has_warmed_up
        and reads_in_parallel
        and all(_value(n, "data_wait") > STARVED for n in recent)
    ):
        found["waiting"] = (
            f"The device waits for data {_value(recent[-1], 'data_wait'):.0%} of the time. Raise "
            "data.workers and the CPUs to match, or shrink the images with "
            "`simclr pack short_side=256`."
        )
    last = next((line for line in reversed(lines) if "effective_rank" in line), None)
    if last and last["effective_rank"] is None:
        found["not finite"] = (
            "The features are not finite, or no image could be read for a score. Lower optim.lr "
            "or raise train.precision, and look at skipped.tsv."
        )
    elif last and _has_collapsed(last):
        found["collapse"] = (
            "The features have collapsed: all images look alike to the backbone (effective rank "
            f"{last['effective_rank']:.1f}, spread {last['feature_spread']:.3f}). Lower optim.lr, "
            "or raise optim.warmup."
        )
    return found


def _has_collapsed(score: Line) -> bool:
    if not (score["step"] and _are_alike(score)):
        return False
    if score.get("start_effective_rank") is None or not _are_alike(score, "start_"):
        return True
    # With LayerScale, an untrained network's features are nearly alike, and they part slowly.
    has_parted = _value(score, "feature_spread") > 2 * _value(score, "start_feature_spread") + 1e-9
    return _value(score, "step") >= PATIENCE_STEPS and not has_parted


def _are_alike(score: Line, prefix: str = "") -> bool:
    rank = _value(score, f"{prefix}effective_rank")
    return rank < COLLAPSED_RANK or _value(score, f"{prefix}feature_spread") < COLLAPSED_SPREAD


def _value(line: Line, name: str) -> float:
    return line.get(name) or 0.0
