"""Commands touch only what they wrote, write nothing before their checks, and use or refuse each option."""

import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import at_call, crash, same_weights
from PIL import Image
from typer.testing import CliRunner

from latentpilot import ae, control, data
from latentpilot.ae.store import encoder_digest, load_encoders, save_encoders
from latentpilot.ae.training.trainer import Trainer
from latentpilot.cli.commands import app
from latentpilot.control import stages
from latentpilot.control.agent.store import encoder_path, resumable, save_policy
from latentpilot.control.training.agent_trainer import AgentTrainer
from latentpilot.control.workflows import sweep
from latentpilot.data import LatentpilotError

pytestmark = pytest.mark.usefixtures("one_thread")
ENV = "latentpilot/Reach-v0"
OLD = Path(__file__).parents[1] / "samples" / "format1"
TINY = {"env.args.size": 16, "env.max_episode_steps": 10, "workers": 1, "checks": False, "ae.width": 4}
TINY |= {"ae.latent_dim": 8, "run.ae_steps": 2, "run.rounds": 1, "agent.evaluations": 1, "agent.eval_episodes": 1}
LOOKALIKES = [
    *("encoder-mine.safetensors", "encoder.old.preview.png", "model-best.zip"),
    *(".lock", ".tmpABCDEF", ".notes.1.tmp.txt", "shard-000.h5", "unfinished/notes.txt"),
    "events.out.tfevents.1.mine",
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(*folders):
    paths = [folder / name for folder in folders for name in LOOKALIKES]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    return paths


def refused(folder, message, call, *args, **options):
    before = contents(folder)
    with pytest.raises(LatentpilotError, match=message):
        call(*args, **options)
    assert contents(folder) == before


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    control.run(ENV, folder, steps=60, seed=1, settings=TINY)
    return folder


@pytest.fixture
def run(first, tmp_path):
    return shutil.copytree(first, tmp_path / "run")


@pytest.fixture
def commands(run, tmp_path):
    """Each writing command, by the folder or file that it writes."""
    frames, encoder, agent, photos = run / "dataset", run / "encoder.safetensors", run / "agent", tmp_path / "photos"
    photos.mkdir()
    Image.new("RGB", (16, 16)).save(photos / "0.png")
    return {
        "run": lambda **flag: control.run(ENV, run, steps=60, settings=TINY, **flag),
        "collect": lambda **flag: control.collect(ENV, frames, frames=20, settings=TINY, **flag),
        "import": lambda **flag: data.import_frames(photos, frames, **flag),
        "train-ae": lambda **flag: control.train_ae(frames, encoder, steps=2, settings=TINY, **flag),
        "train-agent": lambda **flag: control.train_agent(ENV, encoder, agent, steps=30, settings=TINY, **flag),
        "imitate": lambda **flag: control.imitate(frames, encoder, agent, steps=2, **flag),
        "inspect": lambda **flag: ae.inspect_encoder(encoder, frames, run / "report.html", **flag),
        "export": lambda **flag: control.export(agent, agent / "agent.onnx", **flag),
        "video": lambda **flag: control.evaluate(agent, env=ENV, episodes=1, video=agent / "play.mp4", **flag),
    }


def test_a_users_files_outlast_every_command(run, commands):
    mine = plant(run, run / "dataset", run / "agent")
    for name in ("run", "collect", "train-ae", "train-agent"):
        commands[name](force=True)
        commands[name](**{"append" if name == "collect" else "resume": True})
    # As in a folder of format 1.
    (run / "agent" / ".latentpilot").unlink()
    for name in ("inspect", "video", "imitate", "import"):
        commands[name](force=True)
    assert [path.read_text() for path in mine] == ["mine"] * len(mine)
    assert (run / "agent" / "play.mp4").exists() and not (run / "agent" / "checkpoint.safetensors").exists()


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("run.json", "run"),
        ("dataset/shard-20300101T000000000000-abcdef-00000.h5", "run collect import"),
        *(
            (f"encoder.{ending}", "run train-ae")
            for ending in ("safetensors", "preview.png", "safetensors.checkpoint", "interrupted.safetensors")
        ),
        *(
            (f"agent/{name}", "run train-agent imitate")
            for name in ("agent.json", "model.zip", "progress.csv", "curve.png", "encoder-2.safetensors")
        ),
        ("report.html", "inspect"),
        ("agent/agent.onnx", "export"),
        ("agent/play.mp4", "video"),
    ],
)
def test_a_users_file_under_a_name_that_we_need_is_refused_at_once(run, commands, file, names, recorded):
    if not recorded:
        (run / "agent" / ".latentpilot").unlink()
    (run / file).write_text('{"mine": true}')
    for name in names.split():
        for flag in ("force", "resume")[: 1 + (name in ("run", "train-ae", "train-agent"))]:
            refused(run, f"{Path(file).name} already exists, and latentpilot did not", commands[name], **{flag: True})


def test_a_sweep_keeps_a_users_files(first, tmp_path, monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setattr(sweep, "cluster", lambda _: sweep.nullcontext())
    monkeypatch.setattr(sweep, "check_shared", lambda _: None)

    def score(engine, jobs):
        work = tmp_path / json.loads((tmp_path / "sweep.json").read_text())["work"]
        for job in jobs:
            sweep.write(job.folder(work) / "outcome.json", sweep.Outcome(job, 0.0, mean_return=1.0))

    monkeypatch.setattr(sweep.Engine, "run", score)
    options = {"seeds": 1, "steps": 60, "settings": TINY, "demos": [OLD / "dataset", first / "dataset"]}
    control.sweep(ENV, tmp_path, **options)
    mine = plant(tmp_path, tmp_path / "runs")
    control.sweep(ENV, tmp_path, force=True, **options)
    (tmp_path / ".latentpilot").unlink()
    control.sweep(ENV, tmp_path, resume=True, **options)
    assert [path.read_text() for path in mine] == ["mine"] * len(mine)
    assert len(json.loads((tmp_path / "sweep.json").read_text())["demos"]) == 2
    (tmp_path / "trials.csv").write_text("mine")
    for flag in ("force", "resume"):
        refused(tmp_path, "trials.csv already exists", control.sweep, ENV, tmp_path, **options, **{flag: True})


def test_a_run_of_format_1_is_replaced_around_a_users_copies(tmp_path):
    run = shutil.copytree(OLD, tmp_path / "run")
    mine = shutil.copy(run / "encoder.safetensors", run / "agent" / "encoder-mine.safetensors")
    control.run(ENV, run, steps=60, force=True, encoder=mine, settings=TINY)
    assert mine.read_bytes() == (OLD / "encoder.safetensors").read_bytes()
    assert control.info(run)["agent"]["env_steps"] <= 60 and not (run / "encoder.safetensors").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algo": "td3"}, "another algorithm"),
        ({"settings": {"workers": 2}}, "another workers"),
        ({"settings": {"agent.history": 3}}, "another agent.history"),
        ({"settings": {"sac.buffer_size": 999}}, "another sac.buffer_size"),
        ({"seed": 0}, "another --seed"),
        ({"settings": {"ae.latent_dim": 6}}, "another ae.latent_dim"),
        ({"settings": {"ae.crop": [1, 1, 0, 0]}}, "another ae.crop"),
        ({"settings": {"collect.frames": 7}}, "another collect.frames"),
        ({"settings": {"run.ae_steps": 7}}, "another run.ae_steps"),
        ({"settings": {"sac.learning_starts": 7}}, "another sac.learning_starts"),
        ({"dataset": OLD / "dataset"}, "without --dataset"),
        ({"encoder": OLD / "encoder.safetensors"}, "without --encoder"),
        ({"demos": OLD / "dataset"}, "without these --demos"),
    ],
)
def test_what_a_resumed_run_would_ignore_is_refused(run, options, message):
    refused(run, message, control.run, ENV, run, resume=True, **options)


def test_a_run_resumes_only_on_the_sources_that_it_began_with(first, tmp_path):
    run, own, other = tmp_path / "run", first / "dataset", OLD / "dataset"
    control.run(ENV, run, steps=30, dataset=own, demos=[own, own], settings=TINY)
    refused(run, "another --dataset", control.run, ENV, run, resume=True, dataset=other)
    refused(run, "without these --demos", control.run, ENV, run, resume=True, dataset=own, demos=[own, other])
    refused(run, "another encoder", control.train_agent, ENV, OLD / "encoder.safetensors", run / "agent", resume=True)
    moved = shutil.copytree(own, tmp_path / "moved")
    assert control.run(ENV, run, steps=50, resume=True, dataset=moved, demos=moved).env_steps > 40


def test_a_finished_encoder_is_not_passed_off_as_another(run, tmp_path):
    frames, out = run / "dataset", tmp_path / "encoder"
    control.train_ae(frames, out, steps=2, seed=1, settings=TINY)
    for name, options in {"ae.latent_dim": {"settings": {"ae.latent_dim": 6}}, "ae.steps": {"steps": 3}}.items():
        refused(tmp_path, f"another {name}", control.train_ae, frames, out, resume=True, **options)
    refused(tmp_path, "another --seed", control.train_ae, frames, out, resume=True, seed=2)
    refused(tmp_path, "another dataset", control.train_ae, OLD / "dataset", out, resume=True)
    assert control.train_ae(frames, out, resume=True).steps == 0


def test_frames_of_another_recipe_are_not_appended(run):
    options = {"append": True, "settings": TINY | {"env.repeat": 4}}
    refused(run, r"another env\.repeat \(1, not 4\)", control.collect, ENV, run / "dataset", **options)


def test_a_live_runs_dataset_is_not_replaced(run, commands, monkeypatch):
    def train_on(*_, **__):
        refused(run, "Another command is using", commands["collect"], force=True)
        crash(None)

    monkeypatch.setattr(stages, "train_on", train_on)
    with pytest.raises(MemoryError):
        commands["run"](resume=True)


def test_the_runs_encoder_follows_its_agent_through_a_refresh(run, monkeypatch):
    agent, real = run / "agent", stages.train_on

    def refreshing(*args, **more):
        trained = real(*args, **more)
        policy = control.load_agent(agent).policy
        save_encoders(encoder_path(agent, 2), load_encoders(OLD / "encoder.safetensors"))
        save_policy(agent, policy, 60, 2)
        return trained

    monkeypatch.setattr(stages, "train_on", refreshing)
    result = control.run(ENV, run, resume=True)
    assert same_weights(result.encoder, OLD / "encoder.safetensors")
    assert len({encoder_digest(path) for path in run.rglob("encoder*.safetensors")}) == 1


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("moment", [(Trainer, "_batch", 2), (AgentTrainer, "_report", 2)])
def test_an_agent_keeps_its_encoder_beside_it_until_it_is_replaced(run, first, monkeypatch, moment, killed):
    encoder, picture = run / "encoder.safetensors", run / "encoder.preview.png"
    with monkeypatch.context() as patch, suppress(MemoryError):
        at_call(patch, *moment, crash if killed else lambda _: signal.raise_signal(signal.SIGINT))
        assert control.run(ENV, run, steps=60, seed=2, force=True, settings=TINY).interrupted
    assert (
        encoder_digest(encoder) == encoder_digest(run / "agent" / encoder.name) == encoder_digest(first / encoder.name)
    )
    result = control.run(ENV, run, resume=True)
    assert (
        encoder_digest(encoder) == encoder_digest(run / "agent" / encoder.name) != encoder_digest(first / encoder.name)
    )
    assert (result.encoder, result.picture) == (encoder, picture)
    assert picture.read_bytes() != (first / picture.name).read_bytes()
    assert {path.name for path in run.iterdir()} == {path.name for path in first.iterdir()}


def test_only_a_kill_before_the_first_checkpoint_starts_afresh(tmp_path):
    agent = shutil.copytree(OLD / "agent", tmp_path / "agent")
    policy, checkpoint = control.load_agent(agent).policy, agent / "checkpoint.safetensors"
    checkpoint.rename(tmp_path / "checkpoint")
    assert resumable(agent) is None
    (agent / "curve.png").touch()
    refused(agent, "cannot be resumed", resumable, agent)
    (agent / "curve.png").unlink()
    shutil.copy(tmp_path / "checkpoint", checkpoint)
    save_policy(agent, policy, 1)
    checkpoint.unlink()
    refused(agent, "cannot be resumed", resumable, agent)


def test_a_timed_run_checks_the_disk_at_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=30e6))
    refused(tmp_path, "needs .* MB in", control.run, ENV, tmp_path / "run", minutes=5, settings=TINY)


@pytest.mark.parametrize("command", ["evaluate", "export"])
def test_a_real_time_setting_is_refused_where_nothing_runs_in_real_time(first, tmp_path, command):
    out = ["--out", str(tmp_path / "agent.onnx")] if command == "export" else []
    words = [command, str(first), *out, "--env", ENV, "--set", "env.stall_seconds=1", "--json"]
    assert "as it needs --realtime" in json.loads(CliRunner().invoke(app, words).stdout)["error"]


def test_another_algorithms_setting_is_refused_on_the_command_line(tmp_path):
    words = ["run", ENV, "--out", str(tmp_path), "--workers", "1", "--steps", "9", "--set", "ppo.gamma=0.5", "--json"]
    assert "ppo.gamma would have no effect, as SAC" in json.loads(CliRunner().invoke(app, words).stdout)["error"]
