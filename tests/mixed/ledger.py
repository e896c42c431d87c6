"""What the envs did, as they themselves wrote it down. The trainer is checked against this.

An env writes events to its Ledger as they happen. `Play.history` reads them back as moves and
episodes. A slot is an agent's place in its env.
"""

import bisect
import hashlib
import os
import pickle
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

_IN_MEMORY = defaultdict(list)  # by file: the events of the envs that run in the test's process


def step_id(obs):
    """Identifies the step that is taken from this observation, whose values are random.

    Padding and the order of the axes make no difference, except to planes of 0s and 1s, which only
    their order tells apart.
    """
    values = np.asarray(obs["a"] if isinstance(obs, dict) else obs, np.float32).ravel()
    if values.max(initial=0) != 1 or not np.isin(values, (0, 1)).all():
        values = np.sort(values[values != 0])
    return hashlib.blake2b(values.tobytes(), digest_size=8).hexdigest()


class Ledger:
    """One env's. With `crash_at`, the env kills its worker in that step, once."""

    def __init__(self, file, env, crash_at=None):
        self.file, self.env, self.crash_at = file, env, crash_at
        self.test_process, self.steps = os.getpid(), 0

    def seeded(self, seed, slot=0):
        if seed is not None:
            self._write("seed", slot, seed)

    def begin_step(self):
        self.steps += 1
        if self.steps == self.crash_at and not (mark := self.file.with_suffix(".crashed")).exists():
            mark.touch()
            os._exit(1)
        self._write("step", None, None)

    def ask(self, slot, obs):
        """This agent acts in the next step, on this observation."""
        self._write("ask", slot, step_id(obs))

    def pay(self, slot, reward):
        self._write("pay", slot, float(reward))

    def end(self, slot, terminated, infos):
        """`infos` are the numbers of the episode's last info, by their dotted keys."""
        self._write("end", slot, (bool(terminated), infos))

    def end_game(self):
        """The episodes that have ended since the last call belong together."""
        self._write("end_game", None, None)

    def _write(self, *event):
        if os.getpid() == self.test_process:
            _IN_MEMORY[self.file].append((self.env, *event))
        else:
            with self.file.open("ab", buffering=0) as file:
                file.write(pickle.dumps((self.env, *event)))


@dataclass
class Move:
    """One agent's step. In a turn-based game it lasts until that agent's next one."""

    id: str
    env: int
    slot: int
    update: int  # of this call of train, from 0: the one for which the move was collected
    reward: float = 0.0
    closed: bool = False  # all of its reward has come
    done: bool = False
    terminated: bool = False
    lost_in: int | None = None  # the update before which a worker's restart lost its result


@dataclass
class Episode:
    slot: int
    total: float = 0.0
    length: int = 0
    infos: dict = field(default_factory=dict)
    last_move: Move | None = None


@dataclass
class Game:
    env: int
    update: int  # the one before which it ended
    episodes: list[Episode]


@dataclass
class History:
    seeds: list[int] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    games: list[Game] = field(default_factory=list)


@dataclass
class Play:
    """All that an engine did from one reset on: a rank's training, or an evaluation."""

    file: Path
    num_envs: int
    agents_per_env: int
    batches: list = field(default_factory=list)  # each one's envs, and whether each was restarted
    updates: list[int] = field(default_factory=list)  # how many batches had come at each

    def history(self, self_play=False):
        """Of the steps that the engine delivered. In self-play it leaves out the opponent's."""
        history, pages = History(), self._pages()
        readers = [_Reader(env, history, self_play) for env in range(self.num_envs)]
        previous = {}
        for number, batch in enumerate(self.batches):
            update = bisect.bisect_right(self.updates, number)
            for env in previous:  # a batch's actions are sent before the next batch is received
                readers[env].act(update)
            for env, restarted in batch.items():
                if restarted:
                    readers[env].lose_game(update)
                    while pages[env][0][0][0] != "seed":
                        pages[env].popleft()
                for event in pages[env].popleft():
                    readers[env].read(update, *event)
            previous = batch
        return history

    def _pages(self):
        """Each env's events, with a page for each batch that the env was in."""
        events = _IN_MEMORY.pop(self.file, [])
        if self.file.exists():
            with self.file.open("rb") as file:
                while file.peek(1):
                    events.append(pickle.load(file))
        pages = defaultdict(deque)
        for env, name, slot, value in events:
            if name == "step" or (name, slot) == ("seed", 0):
                pages[env].append([])
            pages[env][-1].append((name, slot, value))
        return pages


class _Reader:
    """Adds one env's events to a History."""

    def __init__(self, env, history, self_play):
        self.env, self.history = env, history
        # In self-play, env 0's opponent starts in slot 0, and the seats change with each game.
        self.opponent = env % 2 if self_play else None
        self.asked, self.playing, self.ended = {}, {}, []

    def read(self, update, name, slot, value):
        if name == "seed":
            self.history.seeds.append(value)
        elif name == "end_game":
            self._count_ended(update)
            self._new_game()
        elif name != "step" and slot != self.opponent:
            episode = self.playing.setdefault(slot, Episode(slot))
            move = episode.last_move
            if name == "pay":
                episode.total += value
                if move:
                    move.reward += value
            elif name == "ask":
                self.asked[slot] = value
                if move:
                    move.closed = True
            else:
                terminated, episode.infos = value
                self.ended.append(self.playing.pop(slot))
                if move:
                    move.closed, move.done, move.terminated = True, True, terminated
                if self.opponent is not None:  # there is no other episode to wait for
                    self._count_ended(update)

    def act(self, update):
        for slot, step in self.asked.items():
            episode = self.playing[slot]
            episode.last_move = Move(step, self.env, slot, update)
            episode.length += 1
            self.history.moves.append(episode.last_move)
        self.asked = {}

    def lose_game(self, update):
        for episode in self.playing.values():
            if episode.last_move:
                episode.last_move.lost_in = update
        self.playing = {}
        self._new_game()

    def _count_ended(self, update):
        if self.ended:
            self.history.games.append(Game(self.env, update, self.ended))
        self.ended = []

    def _new_game(self):
        self.ended = []
        if self.opponent is not None:
            self.opponent = 1 - self.opponent
