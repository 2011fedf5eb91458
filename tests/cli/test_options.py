"""An option that is given is used or refused."""

import json
import shlex
from inspect import Parameter, signature
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from latentpilot import ae, control, data
from latentpilot.cli.commands import app
from latentpilot.cli.output import scores
from latentpilot.control.workflows.run import Run

COMMANDS = get_command(app).commands


def refusal(line):
    result = CliRunner().invoke(app, [*shlex.split(line), "--json"], catch_exceptions=False)
    assert result.exit_code == 1 and result.stderr.count("error:") == 1
    return json.loads(result.stdout)["error"]


@pytest.fixture
def received(monkeypatch):
    """What a line gives the library's function, which must have a parameter for each part of it."""

    def receive(line, name):
        package, calls = {"import_frames": data, "inspect_encoder": ae}.get(name, control), []
        bind = signature(getattr(package, name)).bind

        def stop(*arguments, **keywords):
            calls.append(bind(*arguments, **keywords).arguments)
            raise data.LatentpilotError("Reached.")

        with monkeypatch.context() as patch:
            patch.setattr(package, name, stop)
            assert refusal(line) == "Reached."
        return calls[0]

    return receive


@pytest.mark.parametrize("name", COMMANDS)
def test_no_option_takes_a_second_value_in_place_of_its_first(name):
    for option in COMMANDS[name].params:
        if (flag := option.opts[0]).startswith("--") and not (option.multiple or option.is_flag):
            assert refusal(f"{name} {flag} 1 {flag}=2").startswith(f"{flag} was given more than once")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("run E --set sac.gamma=0.9 --set 'sac.gamma = 0.8'", ["--set sac.gamma"]),
        ("run E --env-arg a=1 --env-arg a=2", ["--env-arg a"]),
        ("sweep E --trials 2 --tune sac.tau=[1] --tune sac.tau=[2]", ["--tune sac.tau"]),
        ("run E --size left=8x8 --size left=9x9", ["--size left"]),
        ("run E --encoder left=a --encoder left=b", ["--encoder left"]),
        ("run E --latent-dim 8 --set ae.latent_dim=9", ["--latent-dim", "ae.latent_dim 8", "--set makes it 9"]),
        ("run E --set 'ae={latent_dim=9}' --latent-dim 8", ["--latent-dim", "--set"]),
        ("run E --env-arg a=1 --set env.args.a=none", ["--env-arg", "--set"]),
        ("run E --steps 5 --set agent.steps=6", ["--steps", "--set"]),
        ("run E --episodes 5 --set agent.eval_episodes=6", ["--episodes", "--set"]),
        ("run E --her --set agent.her=false", ["--her", "--set"]),
        ("run E --hz 5 --set env.realtime=false", ["--hz", "env.realtime"]),
        ("train-ae D --minutes 5 --set ae.minutes=6", ["--minutes", "--set"]),
        ("train-agent --demos D --steps 5 --set imitation.steps=6", ["--steps", "--set"]),
        ("run E --set env.id=F", ["--set env.id"]),
        ("run E --dataset D --frames 9", ["--frames", "--dataset"]),
        ("run E --encoder e --crop 1,1,1,1", ["--crop", "--encoder"]),
        ("sweep E --encoder e --latent-dim 8", ["--latent-dim", "--encoder"]),
        ("run E --hz 5 --workers 2", ["--workers", "real env"]),
        ("collect E --teleop --workers 2", ["--workers", "real env"]),
        ("collect E --device cuda", ["--device", "--agent"]),
        ("train-ae D --set workers=2", ["--set workers"]),
        ("collect E --set sac.gamma=0.9", ["--set sac.gamma"]),
        ("train-ae D --set env.repeat=4", ["--set env.repeat"]),
        ("evaluate A --set agent.history=1", ["--set agent.history"]),
        ("train-agent --demos D --workers 2", ["--workers", "imitation"]),
        ("train-agent --demos D --algo sac", ["--algo", "imitation"]),
        ("train-agent --demos D --set sac.gamma=0.9", ["--set sac.gamma"]),
        ("train-agent --demos D --resume", ["--resume"]),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(tmp_path, monkeypatch, line, named):
    monkeypatch.chdir(tmp_path)
    message = refusal(line if line.startswith("evaluate") else f"{line} --out out")
    assert all(name in message for name in named), message
    assert not list(tmp_path.iterdir())


def test_options_that_agree_add_up(received):
    line = "run E --demos A --demos B --crop 1,2,3,4 --set ae.crop=[1,2,3,4] --steps 5 --set agent.steps=5"
    given = received(f"{line} --set 'ae.sizes={{a=[8,8]}}' --size b=9x9 --neutral hold --observe x,y --seed 0", "run")
    assert (given["demos"], given["steps"], given["seed"]) == ([Path("A"), Path("B")], 5, 0)
    assert given["settings"] == {
        "ae.crop": (1, 2, 3, 4),
        "agent.steps": 5,
        "ae.sizes": {"a": [8, 8], "b": (9, 9)},
        "env.observe": ["x", "y"],
        "env.neutral": "hold",
        "env.realtime": True,
    }


def test_only_a_seed_that_was_given_reaches_a_resumed_run(received):
    assert "seed" not in received("run E --out o --resume", "run")
    assert received("run E --out o --resume --seed 0", "run")["seed"] == 0


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_the_librarys_defaults(name):
    elsewhere = {"import": data.import_frames, "inspect": ae.inspect_encoder}
    taken = signature(elsewhere.get(name) or getattr(control, name.replace("-", "_"))).parameters
    for option in COMMANDS[name].params:
        if option.name in taken and taken[option.name].default is not Parameter.empty:
            assert (option.default or None) == (taken[option.name].default or None), option.name


def test_values_are_typed(received):
    texts = "1e-3", "[64, 64]", "(1,2)", "None", ".5", "left", "2020-01-01", "False"
    line = " ".join(f"--env-arg '{key}={text}'" for key, text in enumerate(texts))
    values = received(f"doctor E {line}", "doctor")["settings"].values()
    assert list(values) == [1e-3, [64, 64], [1, 2], None, 0.5, "left", "2020-01-01", False]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("run E --out o --minutes 1 --dataset D --encoder e --episodes 1 --video v --resume --force --config c", "run"),
        ("collect E --out o --agent A --teleop --encoder e --append --address a --force --config c", "collect"),
        ("import S --out o --size 8x8 --every 2 --force", "import_frames"),
        ("train-ae D --out o --from e --minutes 1 --steps 1 --force --resume --config c", "train_ae"),
        ("train-agent E --out o --encoder e --demos D --minutes 1 --steps 1 --force --resume", "train_agent"),
        ("train-agent --out o --demos D --minutes 1 --steps 1 --force --config c --hz 20", "imitate"),
        ("evaluate A --env E --video v --force --config c", "evaluate"),
        ("export A --out o --env E --dataset D --hz 5 --force --config c", "export"),
        ("sweep E --out o --tune a=1 --compare a,b --address a --cpus 1 --minutes 1 --demos D --resume", "sweep"),
        ("inspect e D --out o --key k --force", "inspect_encoder"),
        ("doctor E --encoder e --config c", "doctor"),
    ],
)
def test_the_library_takes_each_commands_options(received, line, name):
    assert received(f"{line} --seed 7" if name != "import_frames" else line, name).get("seed", 7) == 7


@pytest.mark.parametrize(
    ("mean", "spread", "text"),
    [(-3.21e-6, 4e-7, "-3.21e-06 ± 4e-07"), (-0.0, 0.0, "0 ± 0"), (-3.21e6, 4e5, "-3.21e+06 ± 400000.0")],
)
def test_returns_can_be_read_at_any_scale(mean, spread, text):
    assert scores(Run(mean_return=mean, std_return=spread))[0].startswith(f"Return {text} ")
