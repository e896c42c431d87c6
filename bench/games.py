"""Trains the tasks for games, and plays each agent against random moves from every seat.

python -m bench.games [--native] [SECTION ...]
"""

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from bench.command import run_sections
from bench.commands import python
from bench.report import Report
from vecenv.train import Agent, SeatResult, evaluate, train

GAMES = 1000  # in each seat


def _agents(task: str, args: Namespace) -> Iterator[tuple[str, Agent]]:
    for seed in args.seeds:
        name, log = f"{task}, seed {seed}", []
        with tempfile.TemporaryDirectory() as folder:
            run = train(
                task,
                native=args.native,
                vec="serial",
                seed=seed,
                run_dir=folder,
                quiet=True,
                on_update=log.append,
            )
        print(f"\n{name}: {log[-1]['step']:,} steps in {log[-1]['seconds']:.0f} s")
        yield name, run.agent


def _seats(agent: Agent) -> dict[str, SeatResult]:
    return evaluate(agent, episodes=2 * GAMES, opponent="random").seats


def spread(report: Report, args: Namespace) -> None:
    for name, agent in _agents("spread", args):
        report.aim(f"{name}: cost", -evaluate(agent, episodes=3 * GAMES).mean_return, at_most=21)


def tictactoe(report: Report, args: Namespace) -> None:
    for name, agent in _agents("tictactoe", args):
        for seat, result in _seats(agent).items():
            report.aim(f"{name}: % lost as {seat}", 100 * result.loss_rate, at_most=2)


def connect_four(report: Report, args: Namespace) -> None:
    for name, agent in _agents("connect-four", args):
        for seat, result in _seats(agent).items():
            report.aim(f"{name}: % won as {seat}", 100 * result.win_rate, at_least=95)


def tag(report: Report, args: Namespace) -> None:
    """Against the trained other team, each team's policy beside random moves in its seat."""
    for name, agent in _agents("tag", args):
        trained = evaluate(agent, episodes=4 * GAMES).teams  # a game is four agents' episodes
        for team, other in (("adversary", "agent"), ("agent", "adversary")):
            episodes = GAMES * (3 if other == "adversary" else 1)
            played = evaluate(agent, episodes=episodes, opponent="random", seat=other)
            random = played.seats[other].opponent_return
            print(f"  {team}: {trained[team]:.1f} trained, {random:.1f} at random")
            report.aim(f"{name}: {team} above random", trained[team] - random, at_least=5)


def native_time(report: Report, args: Namespace) -> None:
    """Of each task's whole command, with its C port and without."""
    for task in ("spread", "tag", "tictactoe", "connect-four"):
        seconds = []
        for flag in ("--native", "--no-native"):
            with tempfile.TemporaryDirectory() as folder:
                seconds.append(python("-m", "vecenv", "--env", task, flag, "--run-dir", folder)[0])
        print(f"\n{task}: {seconds[0]:.1f} s with the port, and {seconds[1]:.1f} s without")
        report.aim(f"{task}: share of the time", seconds[0] / seconds[1], at_most=0.2)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[203, 204])
    parser.add_argument("--native", action="store_true", help="train on the C ports")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    run_sections("games", parser, spread, tictactoe, connect_four, tag, native_time)
