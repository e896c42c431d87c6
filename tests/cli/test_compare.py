import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from tests.processes import ROOT
from vecenv.cli import main
from vecenv.config.settings import Config


def write_run(name, slope, updates=10, **settings):
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(Config(**settings).to_toml())
    lines = (
        {"step": 100 * n, "seconds": n, "episode_return": 0, "recent_return": slope * n}
        | ({"eval_return": -n} if n % 5 == 0 else {})
        for n in range(1, updates + 1)
    )
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines) + '{"st')


@pytest.fixture
def runs():
    for seed in (1, 2, 3):
        write_run(f"a{seed}", seed, seed=seed, gamma=0.9, tensorboard=seed == 1)
        write_run(f"b{seed}", 5 + seed, updates=7 + seed, seed=seed, gamma=0.5)


@pytest.mark.usefixtures("runs")
def test_two_settings_with_three_seeds_are_two_lines_with_bands_and_a_table(capsys):
    main(["--mode", "compare", "--runs", "runs", "runs/a1", "--output", "out.png"])
    _, first, second, _ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert first == ["gamma=0.9", "3", "1,000", "20", "10", "10", "30", "10"]
    assert second == ["gamma=0.5", "3", "800", "56", "8", "48", "64", "9"]
    pixels, heights = np.asarray(Image.open("out.png"))[:330].astype(float), []
    for colour in map(np.array, map(ImageColor.getrgb, ("#1f77b4", "#e8740c"))):
        band = 255 + (colour - 255) * 0x38 / 255
        assert (np.abs(pixels - band).max(-1) < 3).sum() > 5000
        heights.append(np.nonzero(np.abs(pixels - colour).max(-1) < 30)[0].mean())
    assert heights[0] > heights[1]  # the second is the better, and so nearer the top


@pytest.mark.usefixtures("runs")
def test_any_metric_and_release_1s_runs_can_be_compared(capsys):
    main(["--mode", "compare", "--runs", "runs", "--metric", "eval_return", "--json"])
    assert [(g["step"], g["mean"]) for g in json.loads(capsys.readouterr().out)] == [
        (1000, -10),
        (500, -5),
    ]
    main(["--mode", "compare", "--runs", str(ROOT / "tests/fixtures/release-1/runs"), "--json"])
    assert "Taxi-v4" in [group["label"] for group in json.loads(capsys.readouterr().out)]


@pytest.mark.usefixtures("runs")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs --runs"),
        ("--runs nowhere", "nowhere is no run's folder"),
        ("--runs runs --output x.pdf", "must be a .png"),
        ("--runs runs --metric eval_retrun", "'eval_return'"),
        ("--runs runs --gamma 0.5", "--gamma has no effect"),
        ("--runs damaged", "metrics.jsonl is damaged"),
    ],
)
def test_bad_input_is_named(capsys, flags, message):
    shutil.copytree("runs/a1", "damaged")
    Path("damaged/metrics.jsonl").write_text("[1]\n")
    with pytest.raises(SystemExit, match="2"):
        main(["--mode", "compare", *flags.split()])
    assert message in capsys.readouterr().err
