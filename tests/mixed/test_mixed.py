"""What must always hold, on seeded draws of a kind of env and a mix of settings.

pytest tests/mixed                                the few dozen draws of CI
pytest tests/mixed -n 2 --draws 2000              draws 0 to 1999
pytest tests/mixed --first-draw 1234 --draws 1    one draw alone
"""

import itertools
import json
import pprint
import re
import warnings
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from tests.mixed import checks, draws
from tests.mixed.batched import check_act_batch
from tests.mixed.exported import check_export
from tests.mixed.probes import Probes
from vecenv.cli.arguments import parse
from vecenv.config.settings import Config
from vecenv.rows.spec import EnvKind
from vecenv.train import evaluate, load_agent
from vecenv.train.demos.recording import record


def pytest_generate_tests(metafunc):
    if "draw" in metafunc.fixturenames:
        count = metafunc.config.getoption("--draws", None)
        first = metafunc.config.getoption("--first-draw", 0)
        numbers = draws.ci_draws() if count is None else range(first, first + count)
        metafunc.parametrize("draw", numbers, indirect=True)


@pytest.fixture
def draw(request):
    """pytest shows what this prints if the draw fails."""
    drawn = draws.Draw(request.param)
    print(f"To rerun: pytest tests/mixed --first-draw {drawn.number} --draws 1")
    print(f"The env is {drawn.kind}, on {drawn.ranks} rank(s), with these settings:")
    pprint.pprint(drawn.settings(), compact=True, sort_dicts=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # these networks are too small for more to help
    yield drawn
    torch.set_num_threads(threads)


def test_every_setting_is_drawn_or_exempt():
    settings = {field.name for field in fields(Config)}
    assert settings - draws.TABLE.keys() == draws.EXEMPT_SETTINGS.keys(), "see draws.py"


def test_every_kind_of_env_is_drawn_or_exempt():
    drawn = {kind.env_kind for kind in draws.KINDS.values()}
    assert set(EnvKind) - drawn == draws.EXEMPT_ENV_KINDS.keys(), "see draws.py"


def test_the_draws_of_ci_cover_every_value_and_situation():
    covered = set().union(*(draws.Draw(number).covers() for number in draws.ci_draws()))
    assert not draws.all_to_cover() - covered


def test_what_must_always_hold(draw, monkeypatch):
    trial = Trial(draw, Probes(draw, monkeypatch))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("always", RuntimeWarning)
        trial.run()
    assert not [str(x.message) for x in caught if not is_expected(draw, str(x.message))]


def is_expected(draw, warning):
    expected = {
        r"max_lag=\d+ has dropped": draw.is_pool,
        r"replacing it \(restart 1 of 1\)": draw.max_restarts,
        r"log_infos: .* has not had a number": draw.log_infos,  # as few episodes may have ended
    }
    return any(applies and re.search(pattern, warning) for pattern, applies in expected.items())


class Trial:
    """All the runs and evaluations of one draw."""

    def __init__(self, draw, probes):
        self.draw, self.probes = draw, probes
        self.seeds = {}  # the env seeds of each rank of each run, and of each evaluation
        self.games = {}  # of each update, by the run's folder
        # A list of partials has no name to be saved under, so it is always passed again.
        self.unnamed = {"env": draw.settings()["env"]} if draw.kind == "list_of_factories" else {}

    def run(self):
        draw, settings = self.draw, self.draw.settings()
        other = {"seed": draw.seed ^ 1, "total_timesteps": 1, "init_from": None}
        self.train("neighbour", **settings | other | {"demos": None, "clone_epochs": None})
        if draw.demos:
            self.record()
        self.train("run", **settings)
        self.repeat()

        step = read_log("run")[-1]["step"]
        self.train("run", resume=True, total_timesteps=step + 1, **self.unnamed)
        agent = load_agent("run")
        self.evaluate("the evaluations of run", agent)
        self.evaluate("an evaluation with a given seed", agent, seed=draw.seed)
        check_export(draw, agent)
        check_act_batch(draw, agent)

        for (one, own), (another, others) in itertools.combinations(self.seeds.items(), 2):
            assert not own & others, f"{one} and {another} share env seeds"

    def train(self, folder, **arguments):
        draw = self.draw
        before = read_log(folder) if arguments.get("resume") else []
        ranks, result = self.probes.train(run_dir=folder, **arguments)
        log = read_log(folder)
        assert log[: len(before)] == before
        assert [line["update"] for line in log] == list(range(1, len(log) + 1))
        lines, first_step = log[len(before) :], before[-1]["step"] if before else 0
        assert len(lines) == len(ranks[0].training.updates) > 0

        histories = [rank.training.history(draw.self_play) for rank in ranks]
        for rank, history in enumerate(histories):
            assert len(set(history.seeds)) == len(history.seeds) >= draw.envs
            self.seeds[f"rank {rank} of {folder} from step {first_step}"] = set(history.seeds)
        checks.check_steps(draw, ranks, histories, lines, first_step)
        self.games[folder] = checks.check_returns(
            draw, histories, lines, self.games.get(folder, ())
        )
        assert result.episode_return == lines[-1]["episode_return"]
        assert result.recent_return == lines[-1]["recent_return"]

        seats, plays = 2 if draw.self_play else 1, ranks[0].evaluations
        evaluated = [line for line in lines if "eval_return" in line]
        assert len(plays) == seats * len(evaluated)
        assert bool(evaluated) == bool(draw.eval_every)
        for at, line in enumerate(evaluated):
            own = plays[at * seats : (at + 1) * seats]
            episodes = draw.episodes(draw.eval_episodes)
            expected = self._expected(f"the evaluations of {folder}", own, episodes)
            checks.check_logged_evaluation(draw, expected, line)

    def record(self):
        draw, team = self.draw, self.draw.teams[0] if self.draw.teams else None
        arguments = {"env": self.unnamed.get("env"), "team": team, "settings": {"vec": "serial"}}
        play = self.probes.record(record, load_agent("neighbour"), Path("recorded"), 5, **arguments)
        history = play.history()
        self.seeds["the recording"] = set(history.seeds)
        checks.check_dataset(draw, history, "recorded", episodes=5)

    def repeat(self):
        """From config.toml, as `--config` reads it, and with the compiled collector if it fits.

        A run that can resume exactly is also stopped half way.
        """
        _, settings = parse(["--config", "run/config.toml"])
        self.probes.collects_in_c = True
        half = len(read_log("run")) // 2 if self.draw.resumes_exactly else 0

        def stop_half_way(run):
            if run.metrics["update"] == half:
                run.stop()

        self.probes.train(run_dir="again", callback=stop_half_way, **settings | self.unnamed)
        if half:
            self.probes.train(run_dir="again", resume=True)
        self.probes.collects_in_c = False
        assert Path("again/config.toml").read_text() == Path("run/config.toml").read_text()
        assert read_checkpoint("again")["config"] == read_checkpoint("run")["config"]
        if self.draw.is_pool and self.draw.vec != "serial":
            return  # which workers are ready first depends on timing
        for again, line in zip(
            *(without_times(read_log(x)) for x in ("again", "run")), strict=True
        ):
            for name in ("episode_return", "recent_return"):  # summed in another order
                assert again.pop(name) == pytest.approx(line.pop(name), abs=1e-12)
            assert again == line
        torch.testing.assert_close(read_weights("again"), read_weights("run"), rtol=0, atol=0)

    def evaluate(self, name, agent, **settings):
        episodes = self.draw.episodes(3)
        settings |= {"episodes": episodes, "vec": "serial"} | self.unnamed
        plays, evaluation = self.probes.evaluate(evaluate, agent, **settings)
        checks.assert_close(vars(evaluation), self._expected(name, plays, episodes), name)

    def _expected(self, name, plays, episodes):
        histories = [play.history() for play in plays]
        self.seeds.setdefault(name, set()).update(*(history.seeds for history in histories))
        return checks.evaluated(self.draw, plays, histories, episodes)


def read_log(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def without_times(log):
    return [{k: v for k, v in line.items() if "seconds" not in k and k != "sps"} for line in log]


def read_checkpoint(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def read_weights(folder):
    saved = read_checkpoint(folder)
    return [policy["weights"] for policy in saved.get("teams", {"": saved}).values()]
