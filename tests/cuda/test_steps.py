"""What holds of a run on CUDA whatever its values. `-k bf16-one` and the like run one part."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import timm
from gpus import needs_the_stand_in, watch
from tiny import last_checkpoint, saved_steps

PIECES = "train.micro_batch_size=2"
COMPILED = "train.compile=true"
# The GPU, the ranks and the settings, of which the precision comes first.
PARTS = {
    "bf16-one": ("h100", 1, ["train.precision=bf16", COMPILED]),
    "bf16-two": ("h100", 2, ["train.precision=bf16", COMPILED, PIECES, "model.patch_drop=0"]),
    "fp16-one": ("t4", 1, ["train.precision=fp16", PIECES, "train.compile=false", "views.small=1"]),
    "fp16-two": (
        "t4",
        2,
        ["train.precision=fp16", PIECES, "optim.name=adamw", "train.compile=false"],
    ),
}
every_part = pytest.mark.parametrize("part", PARTS, indirect=True)
on_two_ranks = pytest.mark.parametrize("part", ["bf16-two", "fp16-two"], indirect=True)


@pytest.fixture(scope="module")
def done():
    return {}


@pytest.fixture
def part(request, done, pictures, tmp_path_factory):
    name = request.param
    if name not in done:
        done[name], folder = None, tmp_path_factory.mktemp(name)
        model, count, typed = PARTS[name]
        ranks = watch("whole_life", count, model, folder, pictures=str(pictures), typed=typed)
        done[name] = SimpleNamespace(name=name, folder=folder, ranks=ranks)
    return done[name] or pytest.fail("its launch has failed, as an earlier test shows")


@every_part
def test_a_run_resumes_and_its_backbone_is_scored_and_embeds(part):
    run, steady = part.folder / "run", part.ranks[0]["steady"]
    assert steady["precision"] == part.name[:4] and steady["compiled"] == ("bf16" in part.name)
    assert saved_steps(run) == [14, 32] and "resuming at step 14" in (run / "train.log").read_text()
    assert last_checkpoint(run)["layout"]["device"] == "cuda" and (run / "report.html").exists()
    assert timm.create_model(f"local-dir:{run}/backbone", pretrained=True).num_features == 384
    for protocol in ("knn", "linear", "finetune"):
        assert json.loads((part.folder / f"{protocol}.json").read_text())["images"] == 12
    # The readout of 50 images has 75 features.
    assert np.load(part.folder / "embeddings.npz")["embeddings"].shape == (62, 75)


@every_part
def test_a_steady_step_neither_waits_for_the_device_nor_fetches_its_batch(part):
    """On a GPU, torch raises at a sync."""
    for results in part.ranks:
        assert results["steady"]["syncs"] == 0
        assert results["uploaders"] == ["MainThread"] + ["feeder"] * 13


@every_part
def test_a_steady_step_stays_within_its_plan(part):
    for results in part.ranks:
        assert results["steady"]["memory"]["peak"] <= results["steady"]["memory"]["plan"]


@needs_the_stand_in
@on_two_ranks
def test_all_ranks_issue_the_same_collectives_in_the_same_order(part):
    first, second = (
        [call for call in results["trace"] if not call[0].startswith("sync")]
        for results in part.ranks
    )
    assert first == second
    assert {"all_reduce", "all_gather", "reduce_scatter"} <= {call for call, _ in first}


def reduced_bytes(step):
    return [size for call, size in step["collectives"] if call == "all_reduce"]


@needs_the_stand_in
@on_two_ranks
def test_gradients_are_reduced_once_and_after_batch_norms_sums(part):
    steady = part.ranks[0]["steady"]
    sizes = reduced_bytes(steady)
    # Two layers each sum a mean and a variance, forward and backward.
    assert sizes[:8] == [512 * 4] * 8
    assert sum(sizes[8:]) == 4 * steady["trained"] + 2 * 4  # The loss and the accuracy are numbers.
    if "bf16" in part.name:  # Each rank sends its half of Muon's matrices of two blocks, in bf16.
        gathered = [size for call, size in steady["collectives"] if call == "all_gather"]
        assert sum(gathered[-3:]) == 2 * 12 * 384**2


@needs_the_stand_in
@on_two_ranks
def test_those_watches_catch_a_sync_and_a_second_reduction(part):
    results = part.ranks[0]
    assert results["item"]["syncs"] == 1
    assert sum(reduced_bytes(results["no accumulation"])) > 2 * sum(
        reduced_bytes(results["steady"])
    )


@needs_the_stand_in
@on_two_ranks
def test_no_host_waits_for_another_and_yet_all_stop_at_one_step(part):
    assert part.ranks[1]["overtaken"]
    assert [results["last step"] for results in part.ranks] == [8, 8]
    assert saved_steps(part.folder / "stopped") == [8]


def test_adapting_compiles_never_waits_and_reduces_only_what_trains(pictures, unbroken, tmp_path):
    job = {"pictures": str(pictures), "start": str(unbroken)}
    steady, _ = watch("adapting", 2, "h100", tmp_path, **job)
    assert steady["syncs"] == 0 and steady["compiled"]
    if steady["collectives"]:  # Only the stand-in traces them. The first four are BatchNorm's.
        assert sum(reduced_bytes(steady)[4:]) == 4 * steady["trained"] + 2 * 4
