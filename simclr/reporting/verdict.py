"""Whether a run has paid: its scores against those of its start, in plain words."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from simclr.config.schema import Config
from simclr.reporting.health import troubles
from simclr.reporting.metrics import Line

CLEAR = 0.05  # A difference is clear if the paired test's p-value is below this.
ALARMING = 0.01  # A run is tested many times as it goes, so a warning needs more evidence.
SHRUNK_RANK = 0.5  # An effective rank has collapsed when it is below this share of the start's.
# For each type of label, this measure decides.
MEASURES = {"classes": "balanced_accuracy", "tags": "mean_average_precision", "numbers": "r2"}
NAMES = {
    "balanced_accuracy": "balanced accuracy",
    "mean_average_precision": "mean average precision",
    "r2": "R\u00b2",
    "top1": "top-1",
}
METHODS = {"knn": "kNN", "linear": "a linear probe"}
CAVEATS = {
    "shared_groups": "{:,} groups have images in both splits, which makes the scores too high. "
    "Keep each group in one split.",
    "copied_references": "{:,} references were left out, since they are copies of scored images.",
    "trained_queries": "Pretraining saw {:,} of the scored images, though not their labels. For "
    "a score on unseen images, keep some apart in data.val_root.",
    "missing_queries": "{:,} images could not be read or scored, and the scores lack them.",
}
DOWNLOAD = "facebook/dinov2-small"
DEMO = (
    "The demo only shows that training works: raw pixels are hard to beat on such small, centred "
    "pictures. Next, follow docs/tutorial.md."
)
GENTLER = (
    "Next, try a gentler run: lower optim.lr or model.trained_blocks, and weaken any augmentation "
    "that hides what tells your classes apart (`simclr inspect` shows the views)."
)


def outcome(gains: Mapping[str, float], p_values: Mapping[str, float]) -> str:
    """The mean gain of kNN and the probe decides, unless one of them clearly says the opposite."""
    is_better = sum(gains.values()) > 0
    against = [name for name, gain in gains.items() if (gain > 0) != is_better]
    if p_values["both"] >= CLEAR or any(p_values[name] < CLEAR for name in against):
        return "no clear difference"
    return "better" if is_better else "worse"


def measure_in(score: Mapping[str, Any], prefix: str = "knn_") -> str | None:
    return next((name for name in NAMES if score.get(prefix + name) is not None), None)


def shown(measure: str, value: float) -> str:
    return format(value, {"r2": ".3f", "top1": ".2%"}.get(measure, ".1%"))


def describe_caveats(counts: Mapping[str, Any]) -> list[str]:
    return [text.format(int(counts[name])) for name, text in CAVEATS.items() if counts.get(name)]


def describe_recall(result: Mapping[str, Any]) -> list[str]:
    """The classes that a score's classifier finds least often."""
    worst = sorted(result.get("recall", {}).items(), key=lambda pair: pair[1])[:5]
    listed = ", ".join(f"{name} {recall:.1%}" for name, recall in worst)
    of = f" of {result['name']} by kNN" if "name" in result else ""
    return [f"The lowest recall{of}: {listed}."] if worst else []


def describe_p(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def score_at(lines: Sequence[Line], step: int) -> Line | None:
    return next((n for n in lines if n["step"] == step and "effective_rank" in n), None)


def best_score(lines: Sequence[Line]) -> Line | None:
    """The score of the best checkpoint after step 0, or None if none beats the start.

    The queries have no say. The references choose by cross-validation among themselves, and where
    all labelled images are queries, the last score before any collapse is the best.
    """
    scores: list[Any] = [
        line
        for line in lines
        if line["step"] and line.get("effective_rank") and line.get("start_effective_rank")
    ]
    if judged := [score for score in scores if score.get("start_selection_score") is not None]:
        better = [score for score in judged if _gain(score, "selection_score") > 0]
        return max(better, key=lambda score: _gain(score, "selection_score"), default=None)
    return next((score for score in reversed(scores) if not _has_shrunk(score)), None)


def setbacks(lines: Sequence[Line], best_checkpoint: str) -> dict[str, str]:
    """Return a warning for each way in which the last line, a score, is below the start's."""
    score: Any = lines[-1]
    found = {}
    if score.get("knn_p_value", 1) < ALARMING and _gain(score, f"knn_{measure_in(score)}") < 0:
        found["worse"] = f"The backbone is now worse than its start: {_change(score)}"
    if _has_shrunk(score):
        found["shrunk"] = _shrinking(score)
    cure = [*_fallback(lines, score, best_checkpoint), "If it does not recover, lower optim.lr."]
    return {kind: " ".join([text, *cure]) for kind, text in found.items()}


def verdict(lines: Sequence[Line], score: Line | None, config: Config, location: str) -> list[str]:
    """The verdict on the weights that have this score, as paragraphs. The first can stand alone."""
    known: Any = score or {}
    judged = [line for line in lines if "loss" in line] + ([score] if score else [])
    problems = list(troubles(judged, reads_in_parallel=False).values())
    init = config.model.init
    if init and _has_shrunk(known):
        problems.append(_shrinking(known))
    fallback = _fallback(lines, known, f"{location}/checkpoints/best.pt") if init else []
    run = shlex.quote(location)
    measure = measure_in(known)
    if known.get("p_value") is None or known.get(f"linear_{measure}") is None:
        problems += (fallback if problems else []) + describe_caveats(known)
        return [*problems, *_without_a_verdict(known, run)]

    gains = {method: _gain(known, f"{method}_{measure}") for method in METHODS}
    p_values = {method: known[f"{method}_p_value"] for method in METHODS}
    found = outcome(gains, p_values | {"both": known["p_value"]})
    relation = "from" if found == "no clear difference" else "than"
    start = f"its start, {init}" if init else "its untrained start"
    said = [f"{found.capitalize()} {relation} {start}: {_change(known)}", _baselines(known)]
    said += describe_caveats(known) + problems
    if found == "worse" or _has_shrunk(known):
        said += fallback
    return [*said, _advice(found, known, config, run)]


def _without_a_verdict(score: dict[str, float], run: str) -> list[str]:
    if measure := measure_in(score):
        result = f"kNN {NAMES[measure]} is {shown(measure, score[f'knn_{measure}'])}"
        return [
            f"No verdict: {result}, but it has not been fully tested against its start.",
            f"Next, score both: simclr compare weights={run}",
        ]
    return [
        "No verdict: it has no score on labelled images, and a falling loss does not show a gain.",
        f"Next, with 20 or so labelled images a class: simclr compare weights={run} "
        "data.root=LABELLED",
    ]


def _advice(found: str, score: dict[str, float], config: Config, run: str) -> str:
    if found == "no clear difference" and score["knn_images"] >= config.eval.max_images:
        return (
            f"eval.max_images={config.eval.max_images} has limited this score. "
            f"Next, try simclr compare weights={run}"
        )
    init = config.model.init
    if init is None and config.data.root is None and config.data.builtin == "sample":
        return DEMO
    if init is None:
        return (
            "Pretrained weights may well beat both. Next, see whether they do: "
            f"simclr compare weights={run},{DOWNLOAD}"
        )
    if found == "worse":
        return f"Prefer the start to these weights. {GENTLER}"
    if found == "better":
        return (
            "Next, score the start at its own image size: "
            f"simclr compare weights={run},{shlex.quote(init)}"
        )
    turns = "augment.upright=false if your images have no up or down, "
    return (
        f"Next, try {turns if config.augment.upright else ''}a longer run, "
        "or more labels, which tell a small gain from chance."
    )


def _change(score: dict[str, float]) -> str:
    measure = measure_in(score) or ""
    changes = [
        f"from {shown(measure, score[f'start_{key}'])} to {shown(measure, score[key])} by {name}"
        for method, name in METHODS.items()
        if (key := f"{method}_{measure}") in score
    ]
    test = describe_p(score.get("p_value", score["knn_p_value"]))
    return (
        f"{NAMES[measure]} went {', and '.join(changes)}, on {score['knn_images']:,.0f} images "
        f"(paired test, {test})."
    )


def _baselines(score: dict[str, float]) -> str:
    measure = measure_in(score) or ""
    baselines = {
        "a constant guess": score[f"constant_{measure}"],
        "raw pixels": score[f"pixels_knn_{measure}"],
        "colour statistics": score[f"colours_knn_{measure}"],
    }
    constant, pixels, colours = (shown(measure, value or 0) for value in baselines.values())
    said = (
        f"With no model, a constant guess gives {constant}, and by kNN raw pixels give {pixels} "
        f"and colour statistics {colours}."
    )
    own = score[f"knn_{measure}"]
    if unbeaten := [name for name, value in baselines.items() if (value or 0) >= own]:
        return f"{said} The backbone does not beat {' or '.join(unbeaten)}."
    return said


def _fallback(lines: Sequence[Line], score: Line, checkpoint: str) -> list[str]:
    """Where to turn when a run has done harm. The checkpoint has no figure, as it was chosen."""
    best = best_score(lines)
    if best is None:
        return ["No checkpoint has done better than the start."]
    if best["step"] == score.get("step"):
        return []
    return [f"The checkpoint of step {best['step']:,} may be better: {checkpoint}."]


def _gain(score: dict[str, Any], name: str) -> float:
    return float((score.get(name) or 0) - (score.get(f"start_{name}") or 0))


def _has_shrunk(score: dict[str, Any]) -> bool:
    rank = score.get("effective_rank")
    return bool(rank and rank < SHRUNK_RANK * (score.get("start_effective_rank") or 0))


def _shrinking(score: dict[str, float]) -> str:
    return (
        f"The effective rank has collapsed from the start's {score['start_effective_rank']:.1f} "
        f"to {score['effective_rank']:.1f}, so the features tell fewer things apart."
    )


def describe_result(result: dict[str, Any]) -> str:
    """One line for what `simclr eval` has written."""
    used = result["settings"]
    method = " ".join(filter(None, [result["protocol"], used.get("preset")]))
    size = f" at {used['image_size']} px" if "image_size" in used else ""
    size += f", eval.crop_fraction={used['crop_fraction']}" if "crop_fraction" in used else ""
    measure = measure_in(result, "") or ""
    return (
        f"{method} {NAMES[measure]} on {os.path.basename(used['data'])}{size}: "
        f"{shown(measure, result[measure])}, "
        f"with {used['label_fraction']:.0%} of the labels"
    )
