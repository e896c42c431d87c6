"""The engine's plain twin: a Python loop over ordinary envs, and a comparison with it."""

import copy

import numpy as np
from gymnasium import spaces


def blank(obs=None, info=None, **fields):
    """What one row should hold. An observation of None stands for zeros."""
    row = {"rewards": 0.0, "terminated": False, "truncated": False, "first": False}
    row |= {"episode_returns": 0.0, "episode_lengths": 0, "final_obs": None, "final_info": {}}
    return row | {"obs": obs, "info": info or {}, "mask": obs is not None} | fields


class PlainEnv:
    def __init__(self, env):
        self.env = env

    def reset(self, seed=None):
        self.total, self.length = 0.0, 0
        return [blank(*copy.deepcopy(self.env.reset(seed=seed)), first=True)]

    def step(self, actions):
        obs, reward, terminated, truncated, info = copy.deepcopy(self.env.step(actions[0]))
        self.total, self.length = self.total + float(reward), self.length + 1
        outcome = {"rewards": float(reward), "terminated": terminated, "truncated": truncated}
        if not (terminated or truncated):
            return [blank(obs, info, **outcome)]
        outcome |= {"episode_returns": self.total, "episode_lengths": self.length}
        return [self.reset()[0] | outcome | {"final_obs": obs, "final_info": info}]


class PlainParallelEnv:
    def __init__(self, env):
        self.env = env

    def reset(self, seed=None):
        obs, infos = copy.deepcopy(self.env.reset(seed=seed))
        self.rewards = {agent: [] for agent in self.env.possible_agents}
        return [
            blank(obs[a], infos.get(a), first=True) if a in self.env.agents else blank()
            for a in self.env.possible_agents
        ]

    def step(self, actions):
        env, rows = self.env, []
        acting = {
            a: x for a, x in zip(env.possible_agents, actions, strict=True) if a in env.agents
        }
        for agent, action in acting.items():
            if isinstance(space := env.action_space(agent), spaces.Box):
                acting[agent] = action[: space.shape[0]]
        obs, rewards, terminated, truncated, infos = copy.deepcopy(env.step(acting))
        outcomes = []
        for agent in env.possible_agents:
            outcome = {"rewards": float(rewards[agent])} if agent in acting else {}
            self.rewards[agent] += outcome.values()
            if agent in acting and (terminated[agent] or truncated[agent]):
                earned, self.rewards[agent] = self.rewards[agent], []
                outcome |= {"terminated": terminated[agent], "truncated": truncated[agent]}
                outcome |= {
                    "episode_returns": np.cumsum(earned)[-1],
                    "episode_lengths": len(earned),
                }
                outcome |= {"final_obs": obs[agent], "final_info": infos[agent]}
            outcomes.append(outcome)
            live = agent in env.agents
            rows.append(
                blank(obs[agent], infos[agent], first=agent not in acting) if live else blank()
            )
        rows = rows if env.agents else self.reset()
        return [row | outcome for row, outcome in zip(rows, outcomes, strict=True)]


def pick(nested, index):
    if isinstance(nested, dict):
        return {key: pick(part, index) for key, part in nested.items()}
    return (
        tuple(pick(part, index) for part in nested) if isinstance(nested, tuple) else nested[index]
    )


def sample(space):
    """Like space.sample(), but a Box of shape () gives an array too, as `contains` wants."""
    if isinstance(space, spaces.Dict):
        return {key: sample(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(sample, space))
    return np.asarray(space.sample()) if isinstance(space, spaces.Box) else space.sample()


def stack(space, values):
    if isinstance(space, spaces.Dict):
        return {key: stack(part, [v[key] for v in values]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack(part, [v[i] for v in values]) for i, part in enumerate(space))
    return list(values) if isinstance(space, spaces.Text) else np.array(values, space.dtype)


def assert_observed(space, got, expected):
    """Bit for bit, in the space's dtype, with zeros where a smaller agent is padded."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key in space.keys() if isinstance(space, spaces.Dict) else range(len(space)):
            assert_observed(space[key], got[key], expected[key])
    elif space.dtype.kind == "U":
        assert got.decode() == expected
    else:
        expected, padded = np.asarray(expected, space.dtype), np.zeros(space.shape, space.dtype)
        padded[tuple(map(slice, expected.shape))] = expected
        assert (got.dtype, got.shape) == (space.dtype, space.shape)
        assert got.tobytes() == padded.tobytes()


def assert_identical(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for a, b in zip(got, expected, strict=True):
            assert_identical(a, b)
    elif isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype == object:
            assert_identical(got.tolist(), expected.tolist())
        else:
            np.testing.assert_array_equal(got, expected)
    else:
        assert got == expected


def assert_row(envs, batch, position, row):
    for name in ("obs", "final_obs"):
        if row[name] is None:
            assert not getattr(batch, name)[position].any()
        else:
            got = pick(envs.unpack(getattr(batch, name)), position)
            assert_observed(envs.single_observation_space, got, row[name])
    for name in row.keys() - {"obs", "final_obs", "info", "final_info"}:
        assert getattr(batch, name)[position] == row[name], name
    assert_identical(batch.infos.get(position, {}), row["info"])
    assert_identical(batch.final_infos.get(position, {}), row["final_info"])


def compare(envs, factory, steps, seed=7):
    """Step `envs` and a plain loop side by side at random; return how many episodes ended."""
    count, space = envs.num_agents // envs.num_envs, copy.deepcopy(envs.single_action_space)
    built = [factory() for _ in range(envs.num_envs)]
    plain = [(PlainParallelEnv if hasattr(e, "possible_agents") else PlainEnv)(e) for e in built]
    expected = [env.reset(seed + i) for i, env in enumerate(plain)]
    space.seed(seed)
    batch, endings = envs.reset(seed=seed), 0
    for _ in range(steps):
        assert len(batch.ids) == envs.agents_per_batch
        assert all(batch.infos.values())
        assert not batch.restarted.any()
        for position, row in enumerate(batch.ids.tolist()):
            assert_row(envs, batch, position, expected[row // count][row % count])
        endings += int((batch.terminated | batch.truncated).sum())
        actions = [sample(space) for _ in batch.ids]
        if batch.action_mask is not None and isinstance(space, spaces.Discrete):
            actions = [space.sample(mask.astype(np.int8)) for mask in batch.action_mask]
        for at in range(0, len(batch.ids), count):
            env = batch.ids[at] // count
            expected[env] = plain[env].step(copy.deepcopy(actions[at : at + count]))
        batch = envs.step(stack(space, actions))
    for env in built:
        env.close()
    return endings
