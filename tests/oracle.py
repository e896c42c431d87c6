"""The engine's plain twin: a Python loop over ordinary envs, and a comparison with it."""

import copy

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate


def blank(obs=None, info=None, **fields):
    """What one row should hold. An observation of None stands for zeros."""
    row = {"rewards": 0.0, "terminated": False, "truncated": False, "first": False}
    row |= {"episode_returns": 0.0, "episode_lengths": 0, "final_obs": None, "final_info": {}}
    row |= {"obs": obs, "info": info or {}, "mask": obs is not None, "acting": obs is not None}
    return row | fields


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


class PlainTurnEnv:
    """PettingZoo's own loop of `last` and `step`. A waiting agent keeps what it last saw."""

    def __init__(self, env):
        self.env = env

    def reset(self, seed=None):
        env = self.env
        env.reset(seed=seed)
        self.seen = {a: copy.deepcopy(env.observe(a)) for a in env.agents}
        self.totals, self.moves = dict.fromkeys(env.agents, 0.0), dict.fromkeys(env.agents, 0)
        return [
            row | {"first": True, "info": copy.deepcopy(env.infos[a])} if a in env.agents else row
            for a, row in zip(env.possible_agents, self.rows(), strict=True)
        ]

    def rows(self):
        mover = self.env.agent_selection
        self.seen[mover], *_, info = copy.deepcopy(self.env.last())
        return [
            blank(self.seen.get(a), info if a == mover else None, acting=a == mover)
            for a in self.env.possible_agents
        ]

    def step(self, actions):
        env, mover = self.env, self.env.agent_selection
        env.step(actions[env.possible_agents.index(mover)])
        self.moves[mover] += 1
        outcomes = {a: {"rewards": float(env.rewards[a])} for a in self.seen}
        for agent, outcome in outcomes.items():
            self.totals[agent] += outcome["rewards"]
        while env.agents and any((last := copy.deepcopy(env.last()))[2:4]):
            agent = env.agent_selection
            outcomes[agent] |= dict(
                zip(("final_obs", "_", "terminated", "truncated", "final_info"), last, strict=True),
                episode_returns=self.totals[agent],
                episode_lengths=self.moves[agent],
            )
            del outcomes[agent]["_"], self.seen[agent]
            env.step(None)
        rows = self.rows() if env.agents else self.reset()
        return [row | outcomes.get(a, {}) for a, row in zip(env.possible_agents, rows, strict=True)]


class PlainMembers:
    """The members of a SyncVectorEnv, each stepped on its own."""

    def __init__(self, env):
        self.members = [PlainEnv(member) for member in env.envs]
        self.spends_a_step = env.autoreset_mode.value == "NextStep"

    def reset(self, seed):
        self.due = {}
        return [member.reset(seed + at)[0] for at, member in enumerate(self.members)]

    def step(self, actions):
        return [self.step_member(at, action) for at, action in enumerate(actions)]

    def step_member(self, at, action):
        if at in self.due:
            return self.due.pop(at)
        (row,) = self.members[at].step([action])
        if self.spends_a_step and row["first"]:
            self.due[at] = blank(row["obs"], row["info"], first=True)
            row |= {"obs": None, "info": {}, "mask": False, "acting": False, "first": False}
        return row


def plain_twin(env):
    if hasattr(env, "envs"):
        return PlainMembers(env)
    if hasattr(env, "agent_iter"):
        return PlainTurnEnv(env)
    return (PlainParallelEnv if hasattr(env, "possible_agents") else PlainEnv)(env)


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
    elif isinstance(space, spaces.Sequence):
        stacked = space.stack
        assert_items(space.feature_space, got["items"], got["length"], expected, stacked)
    elif isinstance(space, spaces.Graph):
        assert_items(space.node_space, got["nodes"], got["num_nodes"], expected.nodes)
        links = spaces.Box(0, 1 << 20, (2,), np.int32)
        assert_items(links, got["edge_links"], got["num_edges"], expected.edge_links)
        if space.edge_space is not None:
            assert_items(space.edge_space, got["edges"], got["num_edges"], expected.edges)
    elif isinstance(space, getattr(spaces, "OneOf", ())):
        index, value = expected
        assert got["index"] == index
        assert_observed(space[index], got["values"][index], value)
        assert is_zero(got["values"][:index] + got["values"][index + 1 :])
    elif space.dtype.kind == "U":
        assert got.decode() == expected
    else:
        expected, padded = np.asarray(expected, space.dtype), np.zeros(space.shape, space.dtype)
        padded[tuple(map(slice, expected.shape))] = expected
        assert (got.dtype, got.shape) == (space.dtype, space.shape)
        assert got.tobytes() == padded.tobytes()


def assert_items(space, got, count, expected, stacked=True):
    if stacked and expected is not None:
        expected = list(iterate(batch_space(space, 1), expected)) if fixed(space) else expected
    assert count == len(expected or ())
    for place in range(count):
        assert_observed(space, pick(got, place), expected[place])
    assert is_zero(pick(got, slice(count, None)))


def fixed(space):
    return space.is_np_flattenable and not isinstance(space, spaces.Text)


def is_zero(nested):
    if isinstance(nested, dict | tuple):
        return all(map(is_zero, nested.values() if isinstance(nested, dict) else nested))
    return not any(np.asarray(nested).tobytes())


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


def assert_row(envs, batch, position, row, exact_infos=True):
    for name in ("obs", "final_obs"):
        if row[name] is None:
            assert not getattr(batch, name)[position].any()
        else:
            got = pick(envs.unpack(getattr(batch, name)), position)
            assert_observed(envs.single_observation_space, got, row[name])
    for name in row.keys() - {"obs", "final_obs", "info", "final_info"}:
        assert getattr(batch, name)[position] == row[name], name
    if exact_infos:
        assert_identical(batch.infos.get(position, {}), row["info"])
        assert_identical(batch.final_infos.get(position, {}), row["final_info"])
    else:  # a vector env keeps its members' infos in arrays, which changes their types
        np.testing.assert_equal(batch.infos.get(position, {}), row["info"])
        np.testing.assert_equal(batch.final_infos.get(position, {}), row["final_info"])


def compare(envs, factory, steps, seed=7):
    """Step `envs` and a plain loop side by side at random; return how many episodes ended."""
    count, space = envs.num_agents // envs.num_envs, copy.deepcopy(envs.single_action_space)
    built = [factory() for _ in range(envs.num_envs)]
    plain = list(map(plain_twin, built))
    is_vector = isinstance(plain[0], PlainMembers)
    expected = [env.reset(seed + i * (count if is_vector else 1)) for i, env in enumerate(plain)]
    space.seed(seed)
    batch, endings = envs.reset(seed=seed), 0
    for _ in range(steps):
        assert len(batch.ids) == envs.agents_per_batch
        assert all(batch.infos.values())
        assert not batch.restarted.any()
        for position, row in enumerate(batch.ids.tolist()):
            assert_row(envs, batch, position, expected[row // count][row % count], not is_vector)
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
