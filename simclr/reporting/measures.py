"""Which measure judges a score, and how every command puts it into words."""

import os
from collections.abc import Mapping
from typing import Any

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
    "choosing_queries": "{:,} of the scored images were also used to choose the image size and "
    "the depth, which makes the scores a little too high.",
    "missing_queries": "{:,} images could not be read or scored, so the scores leave them out.",
}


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
