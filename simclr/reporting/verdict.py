"""Whether a run has paid: its scores against those of its start, in plain words."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from simclr.config.schema import Config
from simclr.reporting.health import troubles
from simclr.reporting.measures import (
    METHODS,
    NAMES,
    describe_caveats,
    describe_p,
    measure_in,
    shown,
)
from simclr.reporting.metrics import Line
from simclr.reporting.tables import aligned

CLEAR = 0.05  # A difference is clear if the paired test's p-value is below this.
ALARMING = 0.01  # A run is tested many times as it goes, so a warning needs more evidence.
SHRUNK_RANK = 0.5  # An effective rank has collapsed when it is below this share of the start's.
# A score holds the metrics of up to three models, and a prefix says whose each one is.
TRAINED, START, DOWNLOADED = "", "start_", "download_"
DOWNLOAD = "facebook/dinov2-small"
HEADLINES = {
    "better": "Better than",
    "no clear difference": "No clear difference from",
    "worse": "Worse than",
}
PAID = {
    "better": "So the training paid.",
    "no clear difference": "The training may have paid: the trained weights are ahead.",
    "worse": "The training did not pay.",
}
START_IS_DELIVERED = (
    "So the run delivers its start with a readout. The trained weights are in {run}/checkpoints."
)
START_IS_BETTER = (
    "Since you chose the run's length, it still delivers the trained weights. For its start with a "
    "readout, use weights={run}/start"
)
# A verdict ends with one of these.
ADVICE = {
    "behind the download": "Next, use the download itself, or try a larger model.image_size and "
    "model.depth.",
    "labels unused": "With eval.max_images={max_images}, this score may have left labelled images "
    "out. Next, score on more of them: simclr compare weights={run}",
    "demo": "That was the demo. Next, follow docs/tutorial.md.",
    "from scratch": "Pretrained weights often beat a run from scratch. Next, see whether they do "
    "here: simclr compare weights={run},{download}",
    "worse readout": "Next, use the features without the readout, by adding features=backbone to "
    "other commands. Or fit the readout again with a higher train.readout_images.",
    "worse": "Next, try a gentler run: lower optim.lr or model.trained_blocks, and weaken any "
    "augmentation that hides what tells your classes apart (`simclr inspect` shows the views).",
    "better": "Next, make a classifier: simclr classify weights={run}",
    "no clear difference": "These scores cannot tell a real gain from chance. Next, train for "
    "longer to widen any gain, or label more images to measure it more precisely.{turns}",
}
TURNS = " If your images have no up or down, also train with augment.upright=false."


def outcome(gains: Mapping[str, float], p_values: Mapping[str, float]) -> str:
    """The mean gain of kNN and the probe decides, unless one of them clearly says the opposite."""
    is_better = sum(gains.values()) > 0
    against = [name for name, gain in gains.items() if (gain > 0) != is_better]
    if p_values["both"] >= CLEAR or any(p_values[name] < CLEAR for name in against):
        return "no clear difference"
    return "better" if is_better else "worse"


@dataclass(frozen=True)
class Comparison:
    """One model of a score against another. `ours` and `theirs` are their prefixes."""

    score: Mapping[str, Any]
    ours: str = TRAINED
    theirs: str = START

    def gain(self, metric: str) -> float:
        ours = self.score.get(self.ours + metric) or 0
        theirs = self.score.get(self.theirs + metric) or 0
        return float(ours - theirs)

    @property
    def gains(self) -> dict[str, float]:
        return {method: self.gain(f"{method}_{measure_in(self.score)}") for method in METHODS}

    @property
    def p_values(self) -> dict[str, float]:
        prefix = "" if self.theirs == START else self.ours + self.theirs
        names = {"knn": "knn_p_value", "linear": "linear_p_value", "both": "p_value"}
        score = self.score
        return {key: score[prefix + name] for key, name in names.items() if prefix + name in score}

    @property
    def outcome(self) -> str:
        return outcome(self.gains, self.p_values)

    def describe(self) -> str:
        score = self.score
        measure = measure_in(score) or ""
        changes = []
        for method, name in METHODS.items():
            if (metric := f"{method}_{measure}") in score:
                before = shown(measure, score[self.theirs + metric])
                after = shown(measure, score[self.ours + metric])
                changes.append(f"from {before} to {after} by {name}")
        p_value = self.p_values.get("both", self.p_values["knn"])
        return (
            f"{NAMES[measure]} went {', and '.join(changes)}, on {score['knn_images']:,.0f} images "
            f"(paired test, {describe_p(p_value)})."
        )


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

    def gain(score: Line) -> float:
        return Comparison(score).gain("selection_score")

    if judged := [score for score in scores if score.get("start_selection_score") is not None]:
        best: Line = max(judged, key=gain)
        return best if gain(best) > 0 else None
    return next((score for score in reversed(scores) if not _has_shrunk(score)), None)


def setbacks(lines: Sequence[Line], best_checkpoint: str) -> dict[str, str]:
    """Return a warning for each way in which the last line, a score, is below the start's."""
    score: Any = lines[-1]
    found = {}
    start = Comparison(score)
    if score.get("knn_p_value", 1) < ALARMING and start.gains["knn"] < 0:
        found["worse"] = f"The backbone is now worse than its start: {start.describe()}"
    if _has_shrunk(score):
        found["shrunk"] = _shrinking(score)
    cure = [*_fallback(lines, score, best_checkpoint), "If it does not recover, lower optim.lr."]
    return {kind: " ".join([text, *cure]) for kind, text in found.items()}


def is_behind_its_start(score: Mapping[str, Any]) -> bool:
    """Whether the gradients have not paid, by the mean of kNN and the probe or else by the rank."""
    if "p_value" in score:
        return sum(Comparison(score).gains.values()) <= 0
    return _has_shrunk(score) or not math.isfinite(score["effective_rank"])


def verdict(
    lines: Sequence[Line],
    score: Line | None,
    config: Config,
    location: str,
    delivers_start: bool = False,
) -> list[str]:
    """The verdict on the weights that have this score, as paragraphs. The first can stand alone."""
    known: Any = score or {}
    judged = [line for line in lines if "loss" in line] + ([score] if score else [])
    problems = list(troubles(judged, reads_in_parallel=False).values())
    fallback = []
    if config.model.init:
        fallback = _fallback(lines, known, f"{location}/checkpoints/best.pt")
        if _has_shrunk(known):
            problems.append(_shrinking(known))
    if delivers_start:
        fallback = [START_IS_DELIVERED.format(run=location)]
    run = shlex.quote(location)
    if known.get("p_value") is None or known.get(f"linear_{measure_in(known)}") is None:
        if problems or delivers_start:
            problems += fallback
        return [*problems, *describe_caveats(known), *_without_a_verdict(known, run)]

    if config.model.init and known["step"]:
        is_behind = is_behind_its_start(known)
        if is_behind and not delivers_start:
            problems.append(START_IS_BETTER.format(run=run))
        if is_behind or _has_shrunk(known):
            problems += fallback
    delivered = START if delivers_start else TRAINED
    download = None
    if f"download_knn_{measure_in(known)}" in known:
        download = Comparison(known, delivered, DOWNLOADED)
    advice = ADVICE[_situation(known, download, config)].format(
        run=run,
        max_images=config.eval.max_images,
        download=DOWNLOAD,
        turns=TURNS if config.augment.upright else "",
    )
    findings = [*_comparisons(known, download, config), _baselines(known, delivered)]
    return [*findings, *describe_caveats(known), *problems, advice]


def _comparisons(score: dict[str, float], download: Comparison | None, config: Config) -> list[str]:
    """What the run delivers against the download, and its trained weights against its start."""
    init = config.model.init
    start = Comparison(score)
    against_start = f"{HEADLINES[start.outcome]} {'its start' if init else 'its untrained start'}"
    paid = ""
    if init and score["step"]:
        paid = " " + PAID["worse" if is_behind_its_start(score) else start.outcome]
    if download is None:
        return [f"{against_start}: {start.describe()}{paid}"]
    said = [f"{HEADLINES[download.outcome]} the download, {init}: {download.describe()}"]
    said += _rows(score, config)
    if score["step"]:
        said.append(f"{against_start} ({describe_p(score['p_value'])}).{paid}")
    return said


def _situation(score: dict[str, float], download: Comparison | None, config: Config) -> str:
    """The key of the advice that fits."""
    # Without steps the result is its own start, and only the download can differ from it.
    found = download.outcome if download and not score["step"] else Comparison(score).outcome
    if download and download.outcome == "worse" and found != "worse":
        return "behind the download"
    if found == "no clear difference" and score["knn_images"] >= config.eval.max_images:
        return "labels unused"
    if config.model.init is None:
        is_demo = config.data.root is None and config.data.builtin == "eurosat"
        return "demo" if is_demo else "from scratch"
    if found == "worse" and not score["step"]:
        return "worse readout"
    return found


def _rows(score: dict[str, float], config: Config) -> list[str]:
    measure = measure_in(score) or ""
    blocks = f" with {config.model.depth} blocks" if config.model.depth else ""
    names = {
        DOWNLOADED: "The download, as people use it",
        START: f"With its readout, at {config.model.image_size} px{blocks}",
    }
    if score["step"]:
        names[TRAINED] = "Trained, with its readout"
    cells = [
        [name, *(shown(measure, score[f"{row}{method}_{measure}"] or 0) for method in METHODS)]
        for row, name in names.items()
    ]
    return [f"  {line}" for line in aligned([["", "kNN", "linear probe"], *cells])]


def _without_a_verdict(score: dict[str, float], run: str) -> list[str]:
    if measure := measure_in(score):
        result = f"kNN {NAMES[measure]} is {shown(measure, score[f'knn_{measure}'])}"
        return [
            f"No verdict: {result}, but it has not been fully tested against its start.",
            f"Next, score the run and its start: simclr compare weights={run}",
        ]
    return [
        "No verdict, since that needs a score on labelled images. A falling loss alone does not "
        "show that the features are useful.",
        f"Next, see its clusters and which images to label: simclr classify weights={run}",
    ]


def _baselines(score: dict[str, float], ours: str) -> str:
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
    own = score[f"{ours}knn_{measure}"]
    if unbeaten := [name for name, value in baselines.items() if (value or 0) >= own]:
        return f"{said} The backbone does not beat {' or '.join(unbeaten)}."
    return said


def _fallback(lines: Sequence[Line], score: Line, checkpoint: str) -> list[str]:
    """Where to turn when a run has done harm. It gives no score, as the best of many flatters."""
    best = best_score(lines)
    if best is None:
        return ["No checkpoint has done better than the start."]
    if best["step"] == score.get("step"):
        return []
    return [f"The checkpoint of step {best['step']:,} may be better: {checkpoint}."]


def _has_shrunk(score: Mapping[str, Any]) -> bool:
    rank = score.get("effective_rank")
    return bool(rank and rank < SHRUNK_RANK * (score.get("start_effective_rank") or 0))


def _shrinking(score: dict[str, float]) -> str:
    return (
        f"The effective rank has collapsed from the start's {score['start_effective_rank']:.1f} "
        f"to {score['effective_rank']:.1f}, so the features tell fewer things apart."
    )
