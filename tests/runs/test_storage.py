"""Checkpoints when disks fail, fill up or are far away."""

import errno
import fcntl
import os
import shutil
import sys
import threading
from pathlib import Path

import fsspec
import pytest
import torch
from processes import free_port, module, running, wait_until
from tiny import assert_bit_identical, last_checkpoint, saved_steps, series

import simclr
from simclr.errors import RunError, SettingsError
from simclr.runs import checkpoints
from simclr.training.step import Learner


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def change_one_weight(path):
    content = bytearray(path.read_bytes())
    weights = torch.load(path, weights_only=True)["model"]["backbone.pos_embed"]
    content[content.index(weights.numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [truncate, change_one_weight])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, unbroken, capsys, damage):
    train("run", "checkpoint.every=4", "train.stop_at_step=12")
    damage(Path("run/checkpoints/step-00000012.pt"))
    train("run", "checkpoint.keep=1", "train.stop_at_step=9")
    assert "step-00000012.pt is damaged" in capsys.readouterr().err
    assert sorted(os.listdir("run/checkpoints")) == ["step-00000009.pt", "step-00000012.pt.damaged"]
    assert_bit_identical(train("run"), unbroken)


def test_a_run_with_no_good_checkpoint_is_left_alone(train):
    truncate(train("run", "train.stop_at_step=2") / "checkpoints/step-00000002.pt")
    with pytest.raises(RunError, match="Every checkpoint in run is damaged"):
        train("run")
    assert saved_steps("run") == [2] and list(series("run")) == [1, 2]


def test_a_full_disk_spares_earlier_checkpoints(train, unbroken, monkeypatch):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 50_000:
            raise OSError(errno.ENOSPC, "No space left on device")

    train("run", "checkpoint.keep=1", "train.stop_at_step=4")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="disk is full"):
        patch.setattr(os, "fsync", full)
        train("run", "checkpoint.every=4")
    assert saved_steps("run") == [4]
    assert_bit_identical(train("run"), unbroken)


def test_what_a_killed_job_was_writing_is_removed(train):
    leftover = train("run", "train.stop_at_step=1") / "checkpoints/.step-00000001.pt.x1y2.partial"
    leftover.mkdir()
    (leftover / "file").write_text("half a checkpoint")
    of_another_job = Path("run/.embeddings.npz.x1y2.partial")
    of_another_job.mkdir()
    assert saved_steps(train("run", "train.stop_at_step=2")) == [1, 2] and not leftover.exists()
    assert of_another_job.exists()


def test_milestones_are_kept_for_good(train):
    typed = ["checkpoint.every=2", "checkpoint.keep=2"]
    train("run", *typed, "checkpoint.milestone_every=5", "train.stop_at_step=12")
    assert saved_steps(train("run", *typed, "checkpoint.milestone_every=0")) == [5, 10, 18, 20]


def test_checkpoints_also_come_by_the_clock(train):
    assert len(saved_steps(train("run", "checkpoint.minutes=1e-6", "checkpoint.keep=99"))) > 1


def test_training_goes_on_while_a_snapshot_is_written(train, monkeypatch):
    expected = last_checkpoint(train("stopped", "train.stop_at_step=10"))
    went_on, save, step = threading.Event(), checkpoints.save_sealed, Learner.step

    def watched_step(learner, views, done, lr):
        if done == 15:
            went_on.set()
        return step(learner, views, done, lr)

    def held_back(*arguments):
        assert arguments[1].name == "index.pt" or went_on.wait(30)
        save(*arguments)

    monkeypatch.setattr(Learner, "step", watched_step)
    monkeypatch.setattr(checkpoints, "save_sealed", held_back)
    path = train("run", "checkpoint.every=10") / "checkpoints/step-00000010.pt"
    saved = torch.load(path, weights_only=True)
    torch.testing.assert_close(saved["model"], expected["model"], rtol=0, atol=0)


def test_a_file_system_without_locks_gets_a_warning(train, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert saved_steps(train("run", "train.steps=1")) == [1]
    assert "has no locks" in capsys.readouterr().err


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    module("moto.server")
    module("s3fs")
    port, output = free_port(), tmp_path_factory.mktemp("s3") / "output"
    server = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with pytest.MonkeyPatch.context() as patch, running(server, output):
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        wait_until(lambda: "Running on" in output.read_text())
        storage = fsspec.filesystem("s3")
        storage.mkdir("bucket")
        yield storage


def test_a_run_resumes_from_s3_with_its_local_files_gone(s3, train, unbroken, capsys):
    typed = ["s3://bucket/a/run", "checkpoint.every=4"]
    shutil.rmtree(train(*typed, "train.stop_at_step=10"))
    s3.pipe_file("bucket/a/run/checkpoints/step-00000010.pt", b"cut short")
    shutil.rmtree(train(*typed))
    said = capsys.readouterr()
    assert "resuming at step 8" in said.out and "is damaged" in said.err

    s3.invalidate_cache()
    s3.get("bucket/a/run", "downloaded", recursive=True)
    assert saved_steps("downloaded") == [12, 16, 20]
    assert_bit_identical("downloaded", unbroken)
    weights = "backbone/model.safetensors"
    assert Path("downloaded", weights).read_bytes() == (unbroken / weights).read_bytes()
    assert (train(*typed) / weights).exists() and "already finished" in capsys.readouterr().out

    source = "resume=s3://bucket/a/run/checkpoints/step-00000016.pt"
    assert list(series(simclr.train(source, "device=cpu"))) == [17, 18, 19, 20]
    train(*typed, "resume=never", "train.steps=1")
    assert s3.exists("bucket/a/run-2/backbone/config.json")


def test_a_failed_upload_is_made_up_at_the_next_checkpoint(s3, train, monkeypatch, capsys):
    put = s3.put_file

    def flaky(local, remote):
        if remote.endswith("04.pt") and not Path("failed").exists():
            Path("failed").touch()
            raise ConnectionError("no route")
        return put(local, remote)

    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (s3, url.removeprefix("s3://")))
    monkeypatch.setattr(s3, "put_file", flaky)
    train("s3://bucket/flaky", "checkpoint.every=4", "train.steps=8")
    assert "Trying again at the next checkpoint" in capsys.readouterr().err
    assert len(s3.ls("bucket/flaky/checkpoints", refresh=True)) == 2


def test_the_next_job_uploads_what_the_last_could_not(s3, train, monkeypatch, capsys):
    train("s3://bucket/offline", "train.stop_at_step=2")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="uploads them"):
        patch.setattr(fsspec, "url_to_fs", lambda url: (s3, url.removeprefix("s3://")))
        patch.setattr(s3, "put_file", None)
        train("s3://bucket/offline", "train.stop_at_step=9")
    assert list(series(train("s3://bucket/offline"))) == list(range(1, 21))
    assert "resuming at step 9" in capsys.readouterr().out


@pytest.mark.parametrize("lost", [["run.json"], ["index.pt"], ["run.json", "index.pt"]], ids=str)
def test_what_the_bucket_loses_is_uploaded_again(s3, train, unbroken, lost):
    root = f"bucket/loses-{'-'.join(lost)}"
    train(f"s3://{root}", "train.stop_at_step=8")
    before = {name: s3.cat_file(f"{root}/{name}") for name in lost}
    s3.rm([f"{root}/{name}" for name in lost])
    assert_bit_identical(train(f"s3://{root}"), unbroken)
    assert {name: s3.cat_file(f"{root}/{name}") for name in lost} == before


def test_what_the_bucket_loses_during_a_job_is_uploaded_again(s3, train, monkeypatch):
    step = Learner.step

    def losing(learner, views, done, lr):
        if done == 1:
            s3.rm(["bucket/during/run.json", "bucket/during/index.pt"])
        return step(learner, views, done, lr)

    monkeypatch.setattr(Learner, "step", losing)
    train("s3://bucket/during", "train.stop_at_step=2")
    s3.invalidate_cache()
    assert s3.exists("bucket/during/run.json") and s3.exists("bucket/during/index.pt")


def test_the_only_copy_of_a_run_is_set_aside_and_not_deleted(s3, train, capsys):
    local = train("s3://bucket/emptied", "train.stop_at_step=3")
    s3.rm("bucket/emptied", recursive=True)
    train("s3://bucket/emptied", "train.stop_at_step=1")
    (aside,) = local.parent.glob(f"{local.name}-*")
    assert saved_steps(aside) == [3] and str(aside) in capsys.readouterr().err


def test_local_checkpoints_never_wait_for_an_upload(s3, train, monkeypatch):
    put, saved_meanwhile = s3.put_file, []

    def hanging(local, remote):
        if remote.endswith("02.pt"):
            run = Path(local).parents[1]
            wait_until(lambda: 8 in saved_steps(run))
            saved_meanwhile.extend(saved_steps(run))
        return put(local, remote)

    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (s3, url.removeprefix("s3://")))
    monkeypatch.setattr(s3, "put_file", hanging)
    train("s3://bucket/hangs", "checkpoint.every=2", "checkpoint.keep=9", "train.steps=8")
    assert saved_meanwhile == [2, 4, 6, 8]


def test_a_read_error_does_not_condemn_a_checkpoint(train, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle", "checkpoint")

    train("run", "checkpoint.every=1", "train.stop_at_step=2")
    monkeypatch.setattr(checkpoints, "checksum_of_file", stale)
    with pytest.raises(RunError, match="Stale file handle"):
        train("run")
    assert saved_steps("run") == [1, 2]


def test_a_wrong_url_fails_before_training(s3, train, capsys):
    with pytest.raises(RunError, match="Check that the bucket exists"):
        train("s3://no-such-bucket/run")
    assert "step 1/" not in capsys.readouterr().out
    with pytest.raises(SettingsError, match="cannot open nothing://x"):
        train("nothing://x")


@pytest.mark.parametrize(("chosen", "expected"), [(None, "false"), ("true", "true")])
def test_gcsfs_is_told_to_do_without_grpc(train, monkeypatch, chosen, expected):
    name, seen = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", []

    def importing_gcsfs(_url):  # it reads the variable as it is imported
        seen.append(os.environ.get(name))
        raise ImportError

    monkeypatch.setenv(name, chosen or "")
    if not chosen:
        monkeypatch.delenv(name)
    monkeypatch.setattr(fsspec, "url_to_fs", importing_gcsfs)
    with pytest.raises(SettingsError, match=r"\.\[gcs\]"):
        train("gs://bucket/run")
    assert seen == [expected]
