import re
import tomllib
from pathlib import Path

import pytest

from latentpilot.control.config import resolve as resolve_module
from latentpilot.control.config.resolve import resolve, setting_names, stored_settings
from latentpilot.data import LatentpilotError, Recipe


def test_later_layers_win(tmp_path):
    config = tmp_path / "settings.toml"
    config.write_bytes("\ufeff[sac]\r\ngamma = 0.5\r\ntau = 1e-3\r\n[agent]\r\nsteps = 5\r\n".encode())
    stored = Recipe("CarRacing-v3", {"continuous": True}, repeat=3)
    settings = resolve("CarRacing-v3", config, {"sac.gamma": 0.25, "env.args.verbose": 1}, stored, agent={"steps": 7})
    assert (settings.sac.reward_scale, settings.sac.tau, settings.sac.gamma) == (0.2, 1e-3, 0.25)
    assert (settings.env.repeat, settings.env.args) == (3, {"continuous": True, "verbose": 1})
    assert settings.agent.steps == 7


def test_a_preset_can_be_turned_off():
    assert resolve("CarRacing-v3").env.repeat == 4
    assert resolve("CarRacing-v3", overrides={"preset": False}).env == Recipe("CarRacing-v3")


def test_every_preset_is_valid_and_cartpole_has_none():
    for pattern in tomllib.loads((Path(resolve_module.__file__).parents[1] / "presets.toml").read_text()):
        assert resolve(pattern) != resolve(pattern, overrides={"preset": False})
    assert resolve("CartPole-v1").env == Recipe("CartPole-v1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sac.gama": 0.9}, "Did you mean sac.gamma"),
        ({"gamma": 0.9}, "sac.gamma or td3.gamma"),
        ({"sac.gamma": 2}, "sac.gamma is not valid"),
        ({"sac.learning_rate": float("nan")}, "sac.learning_rate is not valid"),
        ({"agent.algo": "trpo"}, "agent.algo is not valid.*'sac', 'td3'"),
    ],
)
def test_mistakes_name_the_setting(overrides, message):
    with pytest.raises(LatentpilotError, match=message):
        resolve("Pendulum-v1", overrides=overrides)


def test_a_dropped_setting_names_its_successor_and_leaves_a_stored_run(monkeypatch):
    monkeypatch.setitem(resolve_module._DROPPED, "sac.discount", "sac.gamma")
    with pytest.raises(LatentpilotError, match=r"sac\.discount has been replaced by sac\.gamma"):
        resolve("CartPole-v1", overrides={"sac.discount": 0.5})
    assert stored_settings({"env": {"id": "CartPole-v1"}, "sac": {"discount": 0.5, "tau": 0.5}}).sac.tau == 0.5


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    names = " ".join(re.findall(r"^\| (`[^|]+`) \|", manual.partition("## Presets")[0], re.MULTILINE))
    assert set(setting_names()) - {"env.id"} == set(re.findall(r"[\w.]+", names))
