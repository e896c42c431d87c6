"""JitEnvs of each kind. Compiled code cannot keep a ledger, so a twin in Python keeps it."""

import numpy as np

import vecenv
from tests.mixed import spaces
from tests.mixed.envs import PLAYERS
from vecenv.engine.vec_env import engine_of


class Single(vecenv.JitEnv):
    observation_space, action_space = spaces.vector(), spaces.ACTIONS["discrete"](0)
    state = np.dtype(
        [("views", "f4", (3, 4)), ("is_success", "?"), ("out", "?", (3,)), ("turn", "i8")]
    )
    parameters = {"deaths": 0.0, "ending": 0.1}
    infos = ("is_success",)

    def reset(self, rng):
        self.draw(rng)

    def draw(self, rng):
        for slot in range(3):
            for entry in range(4):
                self.views[slot, entry] = rng.uniform(-5, 5)
        self.is_success = rng.random() < 0.5

    def step(self, action, rng):
        self.draw(rng)
        return rng.integers(-12, 12) / 4, rng.random() < self.ending

    def observe(self, obs):
        for entry in range(4):
            obs[entry] = self.views[0, entry]


class Parallel(Single):
    def __init__(self, agents, **kwargs):
        self.agents = PLAYERS[:agents]
        super().__init__(**kwargs)

    def reset(self, rng):
        self.out[0] = self.out[1] = self.out[2] = False
        self.draw(rng)
        self.turn = rng.integers(len(self.agents))

    def is_alive(self, agent):
        return not self.out[agent]

    def step(self, actions, rewards, rng):
        self.draw(rng)
        keenest = -1.0
        for slot in range(len(self.agents)):
            rewards[slot] = slot + rng.integers(-12, 12) / 4
            self.out[slot] |= rng.random() < self.deaths
            keenness = rng.random()
            if not self.out[slot] and keenness > keenest:
                keenest, self.turn = keenness, slot
        return rng.random() < self.ending

    def observe(self, agent, obs):
        for entry in range(4):
            obs[entry] = self.views[agent, entry]


class TurnBased(Parallel):
    def whose_turn(self):
        return self.turn


class Twin:
    """Steps the Python form in an engine of its own, whose adapters the other draws check."""

    def __init__(self, name, kwargs, ledger, seed):
        envs = vecenv.make(f"{name}.as_python", backend="serial", env_kwargs=kwargs)
        self.engine, self.ledger = engine_of(envs), ledger
        ledger.seeded(seed)
        self.engine.async_reset(seed)
        self._ask(self.engine.recv())

    def step(self, actions):
        if actions.ndim == 2:  # the bytes of teams' rows
            actions = actions.view(np.int64)[:, 0]
        self.engine.send(actions)
        batch, ledger = self.engine.recv(), self.ledger
        ledger.begin_step()
        ended = batch.terminated | batch.truncated
        for slot in self.alive:
            ledger.pay(slot, batch.rewards[slot])
            if ended[slot]:
                ledger.end(slot, batch.terminated[slot], batch.final_infos[slot])
        if ended[self.alive].all():
            ledger.end_game()
        self._ask(batch)

    def _ask(self, batch):
        self.alive = np.flatnonzero(batch.mask).tolist()
        for slot in np.flatnonzero(batch.acting).tolist():
            self.ledger.ask(slot, batch.obs[slot])
