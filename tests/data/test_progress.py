from types import SimpleNamespace

import pytest

from latentpilot.data.system import progress


@pytest.mark.parametrize(("before", "left"), [(0, "9:00"), (0.7, "2:00")])
def test_the_time_left_follows_the_pace_since_the_start_or_the_resume(monkeypatch, capsys, before, left):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(progress, "time", clock)
    with progress.Progress("work") as bar:
        bar.update(before, "")
        clock.monotonic = lambda: 60.0
        bar.update(before + 0.1, "")
    assert f" {left} left" in capsys.readouterr().err
