import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from processes import module
from safetensors.torch import load_file
from tiny import STRUCTURED, last_checkpoint, overrides, series

import simclr
from simclr.cli import main
from simclr.evaluation import knn
from simclr.files import SAMPLE
from simclr.training.step import Learner

SHORT = ["train.batch_size=12", "train.steps=12", "log.every=1"]


def evaluate(weights, *typed):
    assert main(["eval", f"weights={weights}", "device=cpu", "out=result.json", *typed]) == 0
    return json.loads(Path("result.json").read_text())


def features_and_labels(weights, arrays, *typed):
    assert main(["embed", f"weights={weights}", f"data.root={arrays}", "device=cpu", *typed]) == 0
    features, given = np.load("embeddings.npz")["embeddings"].astype(float), np.load(arrays)
    train, val = np.split(features, [len(given["train_labels"])])
    return (train, given["train_labels"]), (val, given["val_labels"])


@pytest.fixture(scope="module")
def fitted(arrays, tmp_path_factory):
    """A run on other images gives these such like features that rounding decides some votes."""
    return simclr.train(*overrides(arrays, tmp_path_factory.mktemp("fitted"), STRUCTURED))


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32", "fp64"])
def test_knn_matches_scikit_learn(fitted, arrays, precision, monkeypatch):
    monkeypatch.setattr(knn, "REFERENCES_AT_ONCE", 100)
    monkeypatch.setattr(knn, "QUERIES_AT_ONCE", 40)
    setting = f"train.precision={precision}"
    train, val = features_and_labels(fitted, arrays, setting)
    for temperature in (0.01, 0.03, 0.1):
        theirs = module("sklearn.neighbors").KNeighborsClassifier(
            20, metric="cosine", weights=lambda distance, t=temperature: np.exp(-distance / t)
        )
        ours = evaluate(fitted, f"data.root={arrays}", setting, f"knn.temperature={temperature}")
        assert ours["top1"] == theirs.fit(*train).score(*val) > 0.2
        votes = theirs.predict_proba(val[0])
        own = votes[np.arange(101), val[1]]
        assert ours["top5"] == np.mean((own > 0) & ((votes > own[:, None]).sum(1) < 5))


def test_the_probe_is_within_a_point_of_scikit_learn_and_shuffled_labels_give_chance(unbroken):
    sample = dict(np.load(SAMPLE))
    sample |= {name: sample[name][:1500] for name in ("train_images", "train_labels")}
    np.savez("some.npz", **sample)
    before = last_checkpoint(unbroken)["model"]
    ours = evaluate(unbroken, "protocol=linear", "data.root=some.npz", "baseline=true")
    train, val = features_and_labels(unbroken, "some.npz")
    theirs = module("sklearn.pipeline").make_pipeline(
        module("sklearn.preprocessing").StandardScaler(),
        module("sklearn.linear_model").LogisticRegression(C=ours["settings"]["C"], max_iter=2000),
    )
    assert ours["top1"] == pytest.approx(theirs.fit(*train).score(*val), abs=0.01)
    assert 0.3 < ours["untrained"]["top1"] != ours["top1"] < ours["top5"]
    torch.testing.assert_close(last_checkpoint(unbroken)["model"], before, rtol=0, atol=0)

    for name in ("train_labels", "val_labels"):
        np.random.default_rng(0).shuffle(sample[name])
    np.savez("shuffled.npz", **sample)
    for protocol in ("knn", "linear"):
        result = evaluate(unbroken, f"protocol={protocol}", "data.root=shuffled.npz")
        assert result["top1"] == pytest.approx(0.1, abs=0.03)  # 3 sigma


def test_the_published_probe_resumes_and_leaves_the_backbone_bit_identical(unbroken, monkeypatch):
    typed = ["protocol=linear", "preset=published", *SHORT]
    whole, step = evaluate(unbroken, *typed, "run_dir=whole"), Learner.step

    def signalling(learner, batch, done, lr):
        if done == 4:
            signal.raise_signal(signal.SIGTERM)
        return step(learner, batch, done, lr)

    monkeypatch.setattr(Learner, "step", signalling)
    assert main(["eval", f"weights={unbroken}", "device=cpu", *typed]) == 75
    resumed = evaluate(unbroken, *typed)
    (folder,) = Path("runs").iterdir()
    assert resumed["top1"] == whole["top1"] and series(folder) == series("whole")
    assert whole["settings"]["optim"]["lr"] == 0.04

    given = load_file(unbroken / "backbone/model.safetensors")
    left = load_file(folder / "classifier/model.safetensors")
    changed = {
        name for name in left if name not in given or not torch.equal(left[name], given[name])
    }
    assert changed == {"head.weight", "head.bias", "norm.weight", "norm.bias"}
    assert (left["norm.weight"] == 1).all() and (left["norm.bias"] == 0).all()
    assert main(["eval", f"weights={unbroken}", *typed, "run_dir=whole", "optim.lr=1"]) == 2


def test_fine_tuning_leaves_a_classifier_that_timm_loads(unbroken, pictures):
    typed = ["protocol=finetune", *SHORT, "train.steps=80", "optim.lr=0.01", "label_fraction=0.4"]
    result = evaluate(unbroken, *typed, "run_dir=tuned", "features=backbone")
    assert result["settings"]["training_images"] == 20
    assert series("tuned")[80] < series("tuned")[1] / 2
    rates = {group["lr_scale"] for group in last_checkpoint("tuned")["optimizer"]["param_groups"]}
    assert rates == {1, 0.75, 0.75**2, 0.75**3}

    model = timm.create_model("local-dir:tuned/classifier", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    names, paths = model.pretrained_cfg["label_names"], sorted(pictures.glob("val/*/*.png"))
    guesses = model(torch.stack([prepare(simclr.read_image(path)) for path in paths])).argmax(1)
    hits = [names[guess] == path.parent.name for guess, path in zip(guesses, paths, strict=True)]
    assert np.mean(hits) == result["top1"] > 0.5


def test_a_fine_tuning_continues_at_the_size_that_it_began_with(unbroken):
    typed = ["protocol=finetune", *SHORT, "run_dir=tuned"]
    first = evaluate(unbroken, *typed, "model.image_size=24")
    assert evaluate(unbroken, *typed)["top1"] == first["top1"]
    assert timm.create_model("local-dir:tuned/classifier").patch_embed.img_size == (24, 24)


def test_splits_are_matched_by_name_or_made(unbroken, pictures, capsys):
    expected = evaluate(unbroken)
    shutil.copytree(pictures, "copy")
    shutil.copytree("copy/val/red", "copy/val/blue")
    result = evaluate(unbroken, "data.root=copy")
    assert result["images"] == 18 and round(result["top1"] * 18) == round(expected["top1"] * 12)
    assert "such as blue" in capsys.readouterr().err
    result = evaluate(unbroken, "data.root=copy/train")
    assert (result["images"], result["settings"]["training_images"]) == (50, 40)
    assert result["settings"]["folds"] == 5


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ([], "Say which weights"),
        (["weights=nowhere"], "must be a run with a checkpoint"),
        (["weights=RUN", "protocol=lineer"], "Did you mean linear?"),
        (["weights=RUN", "preset=published"], "belongs to protocol=linear"),
        (["weights=RUN", "data.root=RED"], "needs labels"),
    ],
)
def test_a_wrong_command_is_explained(unbroken, pictures, capsys, typed, said):
    typed = [t.replace("RUN", str(unbroken)).replace("RED", f"{pictures}/val/red") for t in typed]
    assert main(["eval", *typed]) == 2
    assert said in capsys.readouterr().err
