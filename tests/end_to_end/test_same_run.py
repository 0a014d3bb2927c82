"""The same run on 1, 2, 3 and 4 real processes."""

import json
import shutil
import socket

import numpy as np
import on_ranks
import pytest
import torch
from processes import launch_forked
from reference import largest_error, plain_step, tiny_config
from tiny import MULTI_CROP, assert_bit_identical, assert_same_losses, last_checkpoint, series

from simclr.cli import main
from simclr.distributed.collectives import map_tensors
from simclr.distributed.launch.placement import Job

every_layout = pytest.mark.parametrize("processes", [1, 2, 3, 4])


@pytest.fixture(scope="module")
def launched(pictures, messy, unbroken, arrays, tmp_path_factory):
    folders = {}
    for processes in (2, 1, 3, 4):
        out = folders[processes] = tmp_path_factory.mktemp(f"on-{processes}")
        take_over = "from-2" if processes in (1, 3) else None
        if take_over:
            shutil.copytree(folders[2] / "handed-over", out / take_over)
        job = {"pictures": str(pictures), "out": str(out), "take_over": take_over}
        job |= {"messy": str(messy / "images"), "weights": str(unbroken), "arrays": str(arrays)}
        launch_forked(Job("on_ranks:everything", job, "cpu"), processes)
    return folders


def by_rank(launched, processes, key):
    paths = [launched[processes] / f"rank-{rank}.pt" for rank in range(processes)]
    return [torch.load(path, weights_only=True)[key] for path in paths]


@every_layout
@pytest.mark.parametrize(
    ("case", "model"),
    [
        ("whole", []),
        ("uneven pieces", []),
        ("single images", []),
        ("multi-crop", MULTI_CROP),
        ("resnet", on_ranks.RESNET),
        ("efficientnet", on_ranks.EFFICIENTNET),
    ],
)
def test_loss_gradients_and_buffers_match_a_plain_step(launched, pictures, processes, case, model):
    expected = plain_step(tiny_config(pictures, *model))
    for results in by_rank(launched, processes, "gradients"):
        assert largest_error(results[case], expected) < 1e-10


@pytest.mark.parametrize("processes", [2, 3, 4])
@pytest.mark.parametrize(
    "fault",
    [
        "detached gather",
        "no reduction in backward",
        "a factor of the world size",
        "per-rank BatchNorm",
    ],
)
def test_that_comparison_catches_a_planted_fault(launched, pictures, processes, fault):
    expected = plain_step(tiny_config(pictures))
    faulty = by_rank(launched, processes, "gradients")[0][fault]
    name = "backbone.blocks.0.attn.qkv.weight"
    assert largest_error({name: faulty[name]}, {name: expected[name]}) > 1e-4


@every_layout
@pytest.mark.parametrize("name", ["whole", "pieces"])
def test_twenty_steps_give_the_same_losses(launched, unbroken, processes, name):
    assert_same_losses(launched[processes] / name, unbroken)


@pytest.mark.parametrize("processes", [2, 3, 4])
def test_all_that_the_fast_recipes_add_gives_the_same_losses(launched, processes):
    assert_same_losses(launched[processes] / "fast", launched[1] / "fast")


@pytest.mark.parametrize("processes", [2, 3, 4])
def test_bands_give_the_same_losses(launched, processes):
    assert_same_losses(launched[processes] / "bands", launched[1] / "bands")


def test_adapting_is_the_same_run_on_any_layout_and_when_resumed(launched):
    assert_same_losses(launched[2] / "adapted", launched[1] / "adapted")
    expected = series(launched[1] / "adapted", "knn_p_value")
    for processes in (1, 2):
        folder = launched[processes]
        assert_bit_identical(folder / "adapted-resumed", folder / "adapted")
        assert series(folder / "adapted-resumed", "knn_p_value") == expected


def test_a_comparison_does_not_depend_on_the_layout(launched):
    one, two = (json.loads((launched[n] / "compare.json").read_text()) for n in (1, 2))
    assert one == two and len(one["rows"]) == 5


@pytest.mark.parametrize("processes", [2, 3, 4])
def test_knn_accuracy_does_not_depend_on_the_layout(launched, processes):
    expected = series(launched[1] / "whole", "knn_top1")
    assert list(expected) == [0, 10, 20]
    assert series(launched[processes] / "whole", "knn_top1") == expected


@pytest.mark.parametrize("processes", [2, 3, 4])
def test_unreadable_images_get_the_same_replacements(launched, processes):
    ours, expected = launched[processes] / "messy", launched[1] / "messy"
    assert series(ours) == pytest.approx(series(expected), abs=1e-9)
    assert (ours / "skipped.tsv").read_text() == (expected / "skipped.tsv").read_text()


@pytest.mark.parametrize("protocol", ["knn", "linear", "finetune"])
def test_101_images_get_one_score_on_any_layout(launched, protocol):
    results = [json.loads((launched[n] / f"{protocol}.json").read_text()) for n in (1, 2, 3)]
    assert len({(result["top1"], result["top5"]) for result in results}) == 1
    assert [result["images"] for result in results] == [101] * 3


@pytest.mark.parametrize("processes", [2, 3])
def test_fine_tuning_and_embeddings_do_not_depend_on_the_layout(launched, processes):
    ours, expected = launched[processes], launched[1]
    assert series(ours / "tuned") == pytest.approx(series(expected / "tuned"), abs=1e-9)
    ours, expected = (np.load(folder / "embeddings.npz") for folder in (ours, expected))
    assert ours["paths"].tolist() == expected["paths"].tolist()
    np.testing.assert_allclose(ours["embeddings"], expected["embeddings"], atol=1e-6)
    assert (launched[2] / "whole/report.html").exists()


@every_layout
def test_resuming_is_bit_identical(launched, processes):
    assert_bit_identical(launched[processes] / "exact-resumed", launched[processes] / "exact")


@pytest.mark.parametrize("processes", [1, 3])
def test_a_run_saved_on_two_processes_resumes_on_others(launched, unbroken, processes):
    assert last_checkpoint(launched[2] / "handed-over")["step"] == 7
    assert_same_losses(launched[processes] / "from-2", unbroken)


@every_layout
def test_one_ranks_bad_step_is_skipped_by_all(launched, processes):
    folder = launched[processes] / "poisoned"
    assert series(folder, "skipped_steps") == {1: 0, 2: 0, 3: 1, 4: 1}
    assert series(folder)[3] is None
    assert series(folder)[4] == pytest.approx(series(launched[1] / "poisoned")[4], abs=1e-9)
    final = last_checkpoint(folder)
    assert final["model"]["projector.1.num_batches_tracked"] == 3
    assert final["optimizer"]["state"]["backbone.cls_token"]["step"] == 3
    assert all(value.isfinite().all() for value in final["model"].values())


@every_layout
@pytest.mark.parametrize("channel", ["device", "host"])
def test_nested_collectives(launched, processes, channel):
    for rank, results in enumerate(by_rank(launched, processes, channel)):
        expected = on_ranks.expected_collectives(rank, processes)
        assert map_tensors(torch.Tensor.tolist, results) == expected


def test_objects_of_different_sizes_are_gathered(launched):
    assert by_rank(launched, 3, "objects") == [["", "x", "xx"]] * 3


def test_check_passes_and_each_planted_fault_fails_it(launched):
    for verdicts in by_rank(launched, 2, "check"):
        assert verdicts.pop("sound") is None and len(verdicts) == 4
        assert all("differs from the CPU's" in verdict for verdict in verdicts.values())


def test_check_lists_the_hardware_and_exits_with_0(capsys):
    assert main(["check", "device=cpu"]) == 0
    said = capsys.readouterr().out
    assert f"rank 0     host {socket.gethostname()}, device cpu, CPUs " in said
    assert said.endswith("All ranks agree with the CPU.\n")
