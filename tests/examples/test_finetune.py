"""The fine-tune, on a tiny model with random weights."""

import re
from pathlib import Path

import pytest


@pytest.fixture
def finetune(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    import finetune

    finetune.plt.switch_backend("agg")
    return finetune


@pytest.mark.wide
def test_it_learns_as_optax_does_in_less_memory(finetune, tmp_path, capsys):
    options = ["--model=tiny", "--steps=40", "--tokens=16", "--learning-rate=3e-3"]
    finetune.main([*options, f"--plot={tmp_path / 'plot.png'}"])
    before, twin, twin_peak, ours, peak = map(
        float, re.findall(r" (\d+\.\d+)", capsys.readouterr().out)
    )
    assert twin < 0.8 * before and ours == pytest.approx(twin, rel=0.01)
    assert peak < 0.7 * twin_peak and (tmp_path / "plot.png").stat().st_size


def test_a_short_text_is_refused(finetune, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(SystemExit):
        finetune.main(["--model=tiny", f"--text={tmp_path / 'short.txt'}"])
    assert "The text has 10 tokens" in capsys.readouterr().err


@pytest.mark.wide
def test_the_recipe_for_one_card(finetune, tmp_path, capsys):
    options = ["--model=tiny", "--steps=10", "--tokens=200", "--learning-rate=3e-3"]
    finetune.main([*options, "--paged", "--accumulate=3", f"--plot={tmp_path / 'plot.png'}"])
    before, twin, _, ours, _ = map(float, re.findall(r" ([\d,]+\.\d+)", capsys.readouterr().out))
    assert twin < 0.9 * before and ours == pytest.approx(twin, rel=0.01)
