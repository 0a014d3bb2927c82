"""Signals, kills and hangs, in real processes."""

import fcntl
import glob
import multiprocessing
import os
import random
import signal
import sys
import termios
import time
from pathlib import Path

import pytest
import torch
from processes import family, forks, is_gone, running, steps_logged, wait_until
from tiny import TRAIN, assert_bit_identical, overrides, saved_steps, series

from simclr.cli import main
from simclr.data.sources import folder as folder_source
from simclr.errors import Interrupted, RunError
from simclr.evaluation.features import Extractor
from simclr.training.step import Learner

ENDLESS = "train.steps=100000"
INTERRUPTED = 75


def train_in(folder, typed, sabotage=None):
    multiprocessing.set_start_method("fork", force=True)  # or each worker would import torch
    os.chdir(folder)
    os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 2)
    if sabotage:
        sabotage()
    sys.exit(main(["train", *typed]))


def assert_stopped_in_good_order(process, members):
    assert process.wait(60) == INTERRUPTED, Path("output").read_text()
    assert saved_steps("run")[-1] == max(series("run"), default=0)
    assert "Traceback" not in Path("output").read_text()
    wait_until(lambda: all(map(is_gone, members)), 10)


@pytest.mark.parametrize(
    ("number", "whom"),
    [(signal.SIGTERM, "every process"), (signal.SIGINT, "the group"), (signal.SIGUSR1, "rank 1")],
)
def test_a_signal_stops_all_ranks_at_one_step(pictures, train, number, whom):
    typed = overrides(pictures, "run", ENDLESS, "launch.nproc=2", "data.workers=1")
    with running([*TRAIN, *typed]) as process:
        wait_until(lambda: steps_logged("run") >= 2)
        members = family(process)
        assert len(members) == 5
        if whom == "the group":
            os.killpg(process.pid, number)
        for member in {"every process": members, "rank 1": process.children()[1:]}.get(whom, []):
            member.send_signal(number)
        assert_stopped_in_good_order(process, members)
    further = [ENDLESS, f"train.stop_at_step={saved_steps('run')[-1] + 2}"]
    resumed, whole = series(train("run", *further)), series(train("whole", *further))
    assert resumed == pytest.approx(whole, abs=1e-9)


def test_a_signal_while_the_ranks_import_torch(pictures):
    with running([*TRAIN, *overrides(pictures, "run", "launch.nproc=2")]) as process:
        wait_until(lambda: len(process.children()) == 2)
        for member in (members := family(process)):
            member.send_signal(signal.SIGUSR1)
        assert_stopped_in_good_order(process, members)
    assert saved_steps("run") == [0]


@pytest.mark.parametrize(("batch", "step"), [(2, 0), (8, 10), (14, 20)])  # 6 batches a score
def test_an_evaluation_that_a_signal_cuts_short_is_made_up(train, monkeypatch, batch, step):
    calls, embed = [], Extractor.embed

    def signalling(*arguments):
        calls.append(1)
        if len(calls) == batch:
            signal.raise_signal(signal.SIGTERM)
        return embed(*arguments)

    monkeypatch.setattr(Extractor, "embed", signalling)
    typed = ["eval.every=10", "train.micro_batch_size=12"]
    with pytest.raises(Interrupted):
        train("run", *typed)
    assert saved_steps("run") == [step] and step not in series("run", "knn_top1")
    assert_bit_identical(train("run", *typed), train("whole", *typed))


def hang_in_the_first_step():
    def hang(*_):
        Path("hanging").touch()
        time.sleep(600)

    Learner.step = hang


def test_a_second_ctrl_c_exits_at_once(pictures, tmp_path):
    typed = overrides(pictures, "run")
    process = forks().Process(target=train_in, args=(tmp_path, typed, hang_in_the_first_step))
    process.start()
    wait_until(Path("hanging").exists)
    os.kill(process.pid, signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in Path("output").read_text(), 10)
    os.kill(process.pid, signal.SIGINT)
    process.join(10)
    assert process.exitcode == 130


def scan_slowly_and_then_hang():
    is_image = folder_source.is_image
    folder_source.is_image = lambda name: time.sleep(0.07) or is_image(name)  # over 4 s in all
    hang_in_the_first_step()


def test_a_hang_ends_with_stack_traces_and_a_long_scan_is_none(pictures, tmp_path):
    typed = overrides(pictures, "run", "launch.timeout=3")
    process = forks().Process(target=train_in, args=(tmp_path, typed, scan_slowly_and_then_hang))
    process.start()
    process.join(60)
    said = Path("output").read_text()
    assert process.exitcode == 1
    assert "error: No progress for 3 seconds" in said and " in hang\n" in said


def test_a_killed_rank_ends_the_job_and_a_live_job_keeps_others_out(pictures, train):
    typed = overrides(pictures, "run", ENDLESS, "launch.nproc=2", "data.workers=1")
    # With logged losses, a fast machine would get far enough to warn that they stay at chance.
    with running([*TRAIN, *typed, "checkpoint.every=2", "log.every=100000"]) as process:
        wait_until(lambda: saved_steps("run"))
        with pytest.raises(RunError, match="Another job is running in run"):
            train("run", ENDLESS)
        members = family(process)
        process.children()[1].kill()
        assert process.wait(60) == 1
        wait_until(lambda: all(map(is_gone, members)), 10)
    assert Path("output").read_text().startswith("error: [rank 1] was killed by SIGKILL")
    step = saved_steps("run")[-1] + 1
    assert max(series(train("run", ENDLESS, f"train.stop_at_step={step}"))) == step


def save_slowly():
    save = torch.save

    def slow(value, file):
        save(value, file)
        time.sleep(0.03)

    torch.save = slow


def test_a_run_that_is_killed_again_and_again_ends_bit_identical(pictures, train, tmp_path):
    kills, chance = int(os.environ.get("KILLS", 6)), random.Random(0)
    settings = [f"train.steps={12 * kills}", "checkpoint.every=2", "eval.every=8", "data.workers=1"]
    arguments = (tmp_path, overrides(pictures, "run", *settings), save_slowly)
    during_a_save = 0

    def is_saving():
        return bool(glob.glob("run/checkpoints/.*.partial"))

    for kill in range(kills):
        starts = starts_logged()
        process = forks().Process(target=train_in, args=arguments)
        process.start()
        wait_until(lambda starts=starts: starts_logged() > starts)
        goal = max(saved_steps("run"), default=0) + chance.randrange(7)
        wait_until(lambda goal=goal: steps_logged("run") >= goal)
        time.sleep(chance.uniform(0, 0.03))
        if kill % 2:
            wait_until(is_saving)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_a_save += is_saving()
    assert during_a_save and saved_steps("run")
    assert_bit_identical(train("run", *settings), train("whole", *settings))
    assert list(series("run")) == list(range(1, 12 * kills + 1))


def starts_logged():
    log = Path("run/train.log")
    return log.read_text().count("run folder") if log.exists() else 0


def lose_the_terminal_in_step_3():
    """As a dropped ssh session does: the kernel sends SIGHUP, and every write fails."""
    master, terminal = os.openpty()
    os.setsid()
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    os.dup2(terminal, 1)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    plain = Learner.step

    def step(learner, views, done, lr):
        if done == 2:
            os.close(master)
            time.sleep(0.3)  # after which the progress bar is drawn again
        return plain(learner, views, done, lr)

    Learner.step = step


def lose_the_terminal_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    lose_the_terminal_in_step_3()


@pytest.mark.parametrize(
    ("sabotage", "code", "step"),
    [(lose_the_terminal_in_step_3, INTERRUPTED, 3), (lose_the_terminal_under_nohup, 0, 20)],
)
def test_a_hangup_stops_the_run_unless_ignored(pictures, tmp_path, sabotage, code, step):
    process = forks().Process(
        target=train_in, args=(tmp_path, overrides(pictures, "run"), sabotage)
    )
    process.start()
    process.join(60)
    assert (process.exitcode, saved_steps("run")) == (code, [step]), Path("output").read_text()
    assert ("Stopped by SIGHUP" in Path("run/train.log").read_text()) == bool(code)
