import os
import shlex
from dataclasses import FrozenInstanceError

import pytest
import yaml
from tiny import TRAIN, command

from simclr.cli import EXAMPLES, main
from simclr.commands.sweep import compose_sweep
from simclr.config.commands import SCHEMAS
from simclr.config.compose import compose_request, options_of
from simclr.config.schema import Config
from simclr.config.settings import unflatten, with_settings


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("train.batchsize=4", "no key train.batchsize. Did you mean train.batch_size?"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("+trian.epochs=1", "Did you mean train.epochs?"),
        ("model=vit", "Did you mean model.name or"),
        ("train.epochs", "Expected key=value"),
        ("train.steps=many", "train.steps=many is not valid"),
        ("train.epochs=many", "train.epochs=many must be auto or a number above 0"),
        ("train.epochs=null", "train.epochs=null is not valid"),
        ("train.epochs=0", "train.epochs=0 must be auto or a number above 0"),
        ("train.epochs=1,2", "Add -m"),
        ("train.epochs=(", "train.epochs=("),
        ("train.epochs=${nothing}", "train.epochs"),
        ("train.epochs=???", "train.epochs"),
        ("train.micro_batch_size=half", "must be auto or a number above 0"),
        ("train.micro_batch_size=1.5", "train.micro_batch_size"),
        ("train.precision=fp17", "Did you mean fp16?"),
        ("loss.temperature=nan", "loss.temperature=nan must be above 0"),
        ("recipe=cifar", "Did you mean cifar10?"),
        ("device=gpu", "device=gpu must be one of auto, cpu, cuda, xla"),
        ("data.root=", "data.root= has no value"),
        ("model.patch_size=5", "must divide model.image_size=28. Use model.image_size=25 or 30."),
        ("model.name=vit_smal_patch16_224", "Did you mean vit_small_patch16_224?"),
        ("model.name=resnet18", "model.patch_size=4"),
        ("model.timm_arguments=avg", "must be a mapping"),
        ("model.timm_arguments={pool:avg}", "model.timm_arguments={'pool': 'avg'}"),
        ("optim.name=adamww", "Did you mean adamw?"),
        ("optim.name=adahessian", "second derivatives"),
        ("train.batch_size=3001", "Use train.batch_size=3000 or less"),
        ("resume=yes", "resume=yes must be auto, never, or the path of a checkpoint"),
    ],
)
def test_a_wrong_setting_gets_one_line_and_leaves_nothing(typed, said, capsys):
    assert main(["train", "device=cpu", typed]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line
    assert os.listdir() == []


def test_a_wrong_key_does_not_wait_for_torch(tmp_path):
    result = command([*TRAIN, "lr=1"], tmp_path, PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 2
    assert "hydra" in result.stderr and "torch" not in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("path", ["/a/café", "/a/x (1)", "/a/lr=1/x", "/a/a,b", "2024", "${x}"])
def test_paths_are_taken_as_typed(path):
    assert compose_request([f"data.root={path}"]).settings["data.root"] == path


def test_the_default_recipe_follows_data_root_and_model_init():
    assert compose_request([]).settings["recipe"] == "demo"
    assert compose_request(["data.root=x", "model.init=y"]).settings["recipe"] == "adapt"
    settings = compose_request(["data.root=~/x/"]).settings
    assert (settings["recipe"], settings["data.root"]) == ("folder", os.path.expanduser("~/x"))


@pytest.mark.parametrize("recipe", options_of("recipe"))
def test_cfg_prints_each_recipe(recipe, capsys):
    assert main(["train", f"recipe={recipe}", "--cfg", "job", "seed=5"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["recipe"], shown["seed"]) == (recipe, 5)


def test_help_lists_recipes_and_keys(capsys):
    assert main(["train", "--help"]) == 0
    shown = capsys.readouterr().out
    assert "cifar10_cpu" in shown and "micro_batch_size: auto" in shown
    assert len(shown.splitlines()) < 45 and "hue" not in shown
    assert main(["train", "--help-all"]) == 0 and "augment.hue: 0" in capsys.readouterr().out


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_examples_in_help_are_valid(name):
    assert len(EXAMPLES[name]) == 3
    for example in EXAMPLES[name]:
        assert main([name, *shlex.split(example), "--cfg", "job"]) == 0


@pytest.mark.parametrize("recipe", ["demo", "folder", "adapt"])
def test_common_process_counts_divide_the_batch(recipe):
    assert compose_request([f"recipe={recipe}"]).settings["train.batch_size"] % 48 == 0


def test_the_small_published_recipe_differs_only_in_its_model():
    small, base = (
        unflatten(compose_request([f"recipe=imagenet_vit_{size}16"]).settings, Config)
        for size in "sb"
    )
    assert small.model.name == "vit_small_patch16_224"
    assert with_settings(small, {"recipe": base.recipe, "model.name": base.model.name}) == base


def test_a_sweep_crosses_its_values():
    jobs = compose_sweep(["seed=range(2)", "data.root=a,b", "optim.lr=0.5"])
    assert [job.overrides for job in jobs] == [
        {"seed": seed, "data.root": root, "optim.lr": 0.5} for seed in (0, 1) for root in "ab"
    ]


def test_settings_cannot_be_changed_in_passing():
    with pytest.raises(FrozenInstanceError):
        Config().train.batch_size = 2


@pytest.mark.parametrize("recipe", [name for name in options_of("recipe") if "imagenet" in name])
def test_an_imagenet_recipe_does_not_train_on_the_sample(recipe, capsys):
    assert main(["train", f"recipe={recipe}", "device=cpu"]) != 0
    assert "Add data.root=FOLDER" in capsys.readouterr().err
