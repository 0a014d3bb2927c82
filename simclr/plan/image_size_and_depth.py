"""With model.init and train.minutes, a new run chooses its image size and its depth.

Images unlike the web's photos are often served best by a download's middle blocks and by small
views, which also leave time for many steps. Everyday photos need the whole model, as it comes.
Labels tell the two cases apart. Without any, the whole model is the safe choice.
"""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from simclr import log
from simclr.config.schema import Config, KnnConfig
from simclr.config.settings import Settings, flatten, with_settings
from simclr.data.collection import Collection, Splits
from simclr.distributed.backends.base import Backend
from simclr.evaluation.closed_form import fit_readout
from simclr.evaluation.features import Encoded, Extractor
from simclr.evaluation.monitor import ScoredImages
from simclr.evaluation.predictions import Features, all_encoded
from simclr.evaluation.splits import Folds
from simclr.model.backbone import outline, patch_size
from simclr.model.encoder import takes_smaller_sizes
from simclr.model.readout import blocks_to_read, with_readout
from simclr.model.state_dict import count_blocks
from simclr.plan.duration import size_of_scores, time_an_image
from simclr.plan.facts import Choice, Facts, Rule
from simclr.plan.resolve import RunPlan
from simclr.plan.schedule import scale_to_devices
from simclr.runs.weights import Weights, as_download

# A smaller model trains on views of this side, or larger ones if the budget is large. What it
# learns from them holds for larger inputs, which show more.
SMALL_SIDE = 84
ENLARGEMENTS = (2, 4 / 3)  # Its input is larger by one of these. The first is the default.
DEPTH_SHARE, TRAINED_SHARE = 2 / 3, 1 / 3  # These are of the download's blocks.
FASTER = Choice({"train.batch_size": 32, "optim.lr": 1e-4}, "they suit training only a few blocks")
# Whoever states one of these keeps all sizes as they are.
SIZE_KEYS = frozenset({"model.image_size", "views.large_size", "views.small_size"})
AMPLE_STEPS = 400
# The last blocks add over twice this to a score on everyday photos, and under a third elsewhere.
GAIN_ON_PHOTOS = 0.1
TRIAL_IMAGES = 200  # So many fit the smaller model's readout for its trial.
TRIAL_SHARE = 0.1  # The trial is left out if it would take more of the budget than this.


class Scores(NamedTuple):
    probe: float
    knn: float


class Sized(NamedTuple):
    plan: RunPlan[Config]
    of_download: Encoded | None = None  # The verdict needs these features too.
    choosing_queries: int = 0  # So many of the verdict's queries have had a say.


def choose_size_and_depth(
    plan: RunPlan[Config], facts: Facts, initial: Weights, splits: Splits, backend: Backend
) -> Sized:
    """All ranks call it together. The labels give no gradients, and fit no readout."""
    config = plan.config
    if not (config.eval.every or ScoredImages(splits, config.eval.max_images, config.seed).folds):
        return Sized(plan)
    budget = 60 * (config.train.minutes or 0)
    download = as_download(initial, config)
    extractor = _extractor(download, config, backend)
    seconds = time_an_image(extractor, splits["train"], budget)
    plan = plan.extended([size_of_scores(splits, seconds, budget)], facts, backend.host)
    config = plan.config
    scored = ScoredImages(splits, config.eval.max_images, config.seed)
    if (folds := scored.folds) is None:
        return Sized(plan)
    smaller = _smaller_models(config, facts, download, seconds / budget)
    # The references choose among themselves. A cross-validation has no images but its queries.
    is_crossed = len(folds.folds) > 1
    choosing = folds if is_crossed else scored.for_selection
    if not (smaller and choosing):
        return Sized(plan, all_encoded(folds, extractor) if config.eval.every else None)

    of_download = all_encoded(folds, extractor)
    trials = _Trials(config, initial, splits["train"], choosing, extractor)
    work = sum(_share_of_work(with_settings(config, each), download) for each in smaller)
    has_time = 2 * TRIAL_IMAGES * work * seconds < TRIAL_SHARE * budget
    rules: list[Rule] = []
    if trials.gain_of_last_blocks(smaller[-1]) > GAIN_ON_PHOTOS:
        log.row("chosen", "the whole model: it scores far better with its last blocks")
        rules = [_crop_of(download)]
    elif SIZE_KEYS & facts.stated or not has_time:
        reason = "a smaller model is faster, and the last blocks add little to the score"
        rules = _adopting(Choice(smaller[0], reason), config, facts)
    elif best := trials.best_of(smaller, of_download):
        rules = _adopting(Choice(best, "they score best on the labelled images"), config, facts)
    else:
        log.row("chosen", "the whole model: a smaller one scores worse than the download as it is")
    plan = plan.extended(rules, facts, backend.host)
    return Sized(plan, of_download, len(folds.images) if is_crossed else 0)


def _adopting(smaller: Choice, config: Config, facts: Facts) -> list[Rule]:
    """The rules that take this smaller model, and the batch and learning rate that go with it."""
    if config.recipe == "adapt" and "model.trained_blocks" not in facts.stated:
        return [lambda *_: [smaller, FASTER], scale_to_devices]
    return [lambda *_: [smaller]]


def _crop_of(download: Weights) -> Rule:
    own = download.spec.preprocessing
    crop = Choice({"eval.crop_fraction": own.crop_fraction}, "the download's own crop suits photos")
    return lambda *_: [crop] if own.crop_mode == "center" else []


@dataclass
class _Trials:
    """Scores of the initial weights, cut in several ways."""

    config: Config
    initial: Weights
    images: Collection
    folds: Folds
    extractor: Extractor

    def gain_of_last_blocks(self, smaller: Settings) -> float:
        """How much the blocks that a smaller model drops add to a score without a readout."""
        blocks = count_blocks(self.initial.tensors)
        deep = self.config.model.depth or blocks
        shallow = round(DEPTH_SHARE * blocks)
        if deep <= shallow:
            return 0
        with_them = self._score(smaller | {"model.depth": deep})
        without_them = self._score(smaller | {"model.depth": shallow})
        return fmean(with_them) - fmean(without_them)

    def best_of(self, smaller: list[Settings], of_download: Encoded) -> Settings | None:
        """The one that scores best with a readout, unless its probe falls behind the download's."""
        scores = [self._score(each, has_readout=True) for each in smaller]
        best = max(scores, key=fmean)
        if best.probe < _scores(self.folds, of_download, self.extractor.backend).probe:
            return None
        return smaller[scores.index(best)]

    def _score(self, settings: Settings, has_readout: bool = False) -> Scores:
        config = with_settings(self.config, settings | {"train.readout_images": TRIAL_IMAGES})
        start = self.initial.as_start_of(config)
        extractor = self.extractor.with_model(start.backbone(), start.spec.preprocessing)
        readout = fit_readout(extractor, self.images, config) if has_readout else None
        extractor = extractor.with_model(with_readout(extractor.model, readout))
        return _scores(self.folds, all_encoded(self.folds, extractor), extractor.backend)


def _extractor(weights: Weights, config: Config, backend: Backend) -> Extractor:
    model = weights.embedder()
    backend.choose_default_precision(sum(each.numel() for each in model.parameters()), None)
    return Extractor.of(model, weights.spec.preprocessing, flatten(config), backend)


def _smaller_models(
    config: Config, facts: Facts, download: Weights, an_image: float
) -> list[Settings]:
    """The candidates, largest first. An image takes the download `an_image` of the budget."""
    if not blocks_to_read(outline(config.model)):
        return []
    cut = _fewer_blocks(config, facts, count_blocks(download.tensors))
    sizes: list[Settings] = [{}]
    if not SIZE_KEYS & facts.stated:
        side = _affordable_side(with_settings(config, cut), download, an_image)
        sizes = _sizes(config, download, side)
    candidates = [cut | each | {"train.readout_keeps_own": False} for each in sizes]
    least_work = _share_of_work(with_settings(config, candidates[-1]), download)
    return candidates if least_work < _share_of_work(config, download) else []


def _sizes(config: Config, download: Weights, affordable_side: float) -> list[Settings]:
    """The input sizes that go with views of about this side, in whole patches."""
    whole = config.model.image_size
    patch = patch_size(download.spec.architecture, download.spec.arguments)
    side = min(whole, int(affordable_side / patch) * patch)
    inputs = [min(whole, round(factor * side / patch) * patch) for factor in ENLARGEMENTS]
    if side < whole and takes_smaller_sizes(outline(config.model)):
        return [{"model.image_size": n, "views.large_size": side} for n in dict.fromkeys(inputs)]
    return [{"model.image_size": inputs[-1]}]


def _fewer_blocks(config: Config, facts: Facts, blocks: int) -> Settings:
    depth = round(DEPTH_SHARE * blocks)
    trained = config.model.trained_blocks
    if "model.depth" in facts.stated:
        depth = config.model.depth or blocks
    if trained and "model.trained_blocks" in facts.stated:
        depth = max(depth, int(trained))
    elif trained:
        trained = min(depth, max(1, round(TRAINED_SHARE * blocks)))
    return {"model.depth": depth, "model.trained_blocks": trained}


def _affordable_side(config: Config, download: Weights, an_image: float) -> float:
    """The side of the largest views that leave time for ample steps."""
    model = config.model
    assert model.depth is not None
    # The trained blocks also run backwards, which costs twice as much.
    passes = 1 + 2 * int(model.trained_blocks or model.depth) / model.depth
    views = AMPLE_STEPS * config.train.batch_size * config.views.large
    needed = views * passes * an_image * _share_of_work(config, download)
    return max(SMALL_SIDE, model.image_size / math.sqrt(needed))


def _share_of_work(config: Config, download: Weights) -> float:
    """The time that this model takes for an image, as a share of the download's."""
    blocks = count_blocks(download.tensors)
    area = (config.model.image_size / download.spec.preprocessing.size) ** 2
    return area * (config.model.depth or blocks) / blocks


def _scores(folds: Folds, every: Encoded, backend: Backend) -> Scores:
    features = Features.held(folds, every, backend)
    probe = features.by_linear_probe(is_quiet=True)
    return Scores(probe.score(), features.by_knn(KnnConfig()).score())
