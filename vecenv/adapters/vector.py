"""Gymnasium's vector envs, ALE's among them: one env with a row for each of its members."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.adapters.arrays import ArrayAdapter, assign
from vecenv.adapters.attributes import layers, mask_method, owner
from vecenv.adapters.base import Autoreset, Binding
from vecenv.adapters.members import batch_reader, batch_writer, member_of, split_infos
from vecenv.adapters.results import conform_result
from vecenv.errors import InputError
from vecenv.rows import masks
from vecenv.rows.block import Rows
from vecenv.rows.spec import Agents, EnvKind
from vecenv.validation import describe, require_int

Flags = NDArray[np.bool_]

_MODES = {
    "NextStep": Autoreset.NEXT_STEP,
    "SameStep": Autoreset.SAME_STEP,
    "Disabled": Autoreset.DISABLED,
}
# Gymnasium 0.29 resets in the same step, states no mode, and has another name for the key.
_BEFORE_1_0 = gymnasium.__version__.startswith("0.")
_FINAL_OBS = "final_observation" if _BEFORE_1_0 else "final_obs"
_FINAL_INFO = "final_info"
_FINAL_KEYS = (_FINAL_OBS, _FINAL_INFO, f"_{_FINAL_OBS}", f"_{_FINAL_INFO}")


def autoreset_of(env: Any) -> Autoreset:
    # The attribute comes first, as ALE writes its mode to a `metadata` that all its envs share.
    if (layer := owner(env, "autoreset_mode")) is not None:
        mode = layer.autoreset_mode
    else:
        default = "SameStep" if _BEFORE_1_0 and owner(env, "step_wait") else "NextStep"
        mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode", default)
    if (name := getattr(mode, "value", mode)) not in _MODES:
        raise InputError(f"autoreset_mode must be one of {list(_MODES)}, got {mode!r}")
    return _MODES[name]


class VectorAdapter(ArrayAdapter):
    env_kind = EnvKind.VECTOR

    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        spec = self.spec
        self.info_keys = binding.info_keys
        self.modes = [autoreset_of(env) for env in envs]
        self.obs_codec = spec.obs.codec()
        self.obs_writers = [batch_writer(spec.obs.root, rows.obs_bytes()) for rows in self.env_rows]
        self.action_readers = [
            batch_reader(spec.actions.root, rows.actions) for rows in self.env_rows
        ]
        self.mask_codec = masks.mask_codec(spec.action_space, spec.mask_size)
        declared = envs[0].single_observation_space
        self.mask_in_obs = masks.mask_in_observation(declared, spec.mask_size)
        self.mask_sources = [_mask_method(env) if spec.mask_size else None for env in envs]
        self.mask_methods = [None] * len(envs)  # ArrayAdapter then leaves the masks to this class

    @staticmethod
    def spaces(env: Any) -> tuple[Agents, int]:
        count = require_int("a vector env's num_envs", env.num_envs)
        if getattr(layers(env)[-1], "batch_size", count) != count:
            raise asynchronous_error(env)
        autoreset_of(env)  # refuses an unknown mode
        return {None: (env.single_observation_space, env.single_action_space)}, count

    @staticmethod
    def sample_observations(env: Any) -> Iterator[Any]:
        yield env.reset(seed=0)[0]

    def reset(self, index: int, kwargs: dict[str, Any]) -> None:
        if "reset_mask" in kwargs.get("options", ()):
            raise InputError("a vector env is reset as a whole here: leave out reset_mask")
        if "seed" in kwargs:  # C++ envs take an int32, and add each member's index to it
            kwargs = kwargs | {"seed": kwargs["seed"] % (2**31 - self.count)}
        obs, infos = conform_result("reset", 2, self.reset_env(index, kwargs))
        everyone = np.ones(self.count, np.bool_)
        self.obs_writers[index](obs)
        self.episodes[index].begin_where(everyone)
        self._write_infos_and_masks(index, obs, infos, everyone)

    def reset_env(self, index: int, kwargs: dict[str, Any]) -> Any:
        return self.envs[index].reset(**kwargs)

    def step_env(self, index: int, rows: Rows, episodes: _C.Episodes) -> None:
        # A member that is due for a reset repeats its last action, which its env ignores.
        result = self.envs[index].step(self.action_readers[index]())
        obs, rewards, terminated, truncated, infos = conform_result("step", 5, result)
        assign(rows.rewards, rewards, "rewards")
        assign(rows.terminated, terminated, "terminations")
        assign(rows.truncated, truncated, "truncations")
        # In the NextStep mode, a member that ended in the last step is absent, and now returns.
        if any_returning := np.count_nonzero(rows.mask) < self.count:
            returning = ~rows.mask
            rows.rewards[returning] = rows.terminated[returning] = rows.truncated[returning] = 0
        done, mode = rows.terminated.copy(), self.modes[index]
        # `|` is skipped when it can be: NumPy uses AVX-512 for it, which slows some cores.
        if np.count_nonzero(rows.truncated):
            done |= rows.truncated
        ended = done.nonzero()[0].tolist()
        if ended and mode is Autoreset.SAME_STEP:
            self._end_in_this_step(index, obs, infos, done, ended)
            return
        self.obs_writers[index](obs)
        episodes.record_all()
        if any_returning:
            episodes.begin_where(returning)
        self._add_infos(index, infos, ended, final=True)
        if ended and mode is Autoreset.DISABLED:
            self._write_infos_and_masks(index, obs, infos, ~done)
            self._reset_members(index, done)
            return
        for member in ended:
            episodes.vacate(member)
        self._write_infos_and_masks(index, obs, infos, rows.mask)

    def _end_in_this_step(
        self, index: int, obs: Any, infos: Any, done: Flags, ended: list[int]
    ) -> None:
        """The env has reset these members already, and their last observations are in `infos`."""
        if _FINAL_OBS not in infos:
            raise InputError(
                f"its autoreset_mode is SameStep, but an episode ended with no info[{_FINAL_OBS!r}]"
            )
        rows, episodes = self.env_rows[index], self.episodes[index]
        for member in ended:
            self.obs_codec.pack(infos[_FINAL_OBS][member], rows.obs, member)
        episodes.record_all()
        episodes.begin_where(done)
        self.obs_writers[index](obs)
        self._add_infos(index, infos.get(_FINAL_INFO, {}), ended, final=True)
        rest = {key: x for key, x in infos.items() if key not in _FINAL_KEYS}
        self._write_infos_and_masks(index, obs, rest, rows.mask)

    def _reset_members(self, index: int, chosen: Flags) -> None:
        rows = self.env_rows[index]
        result = self.envs[index].reset(options={"reset_mask": chosen.copy()})
        obs, infos = conform_result("reset", 2, result)
        others = rows.obs[~chosen]
        self.obs_writers[index](obs)
        rows.obs[~chosen] = others
        self.episodes[index].begin_where(chosen)
        self._write_infos_and_masks(index, obs, infos, chosen)

    def _write_infos_and_masks(self, index: int, obs: Any, infos: Any, members: Flags) -> None:
        """Write the infos and the action masks that go with these members' observations."""
        if type(infos) is not dict and not isinstance(infos, Mapping):
            raise InputError(f"a vector env's infos must be a dict, got {describe(infos)}")
        if infos and self.info_keys != ():
            self._add_infos(index, infos, members.nonzero()[0].tolist(), final=False)
        if not self.spec.mask_size:
            return
        rows, method = self.env_rows[index], self.mask_sources[index]
        given = method() if method else (obs if self.mask_in_obs else infos).get(masks.KEY)
        if given is None:
            rows.action_mask[members] = True
            return
        has_one = None if method or self.mask_in_obs else infos.get(f"_{masks.KEY}")
        for member in members.nonzero()[0].tolist():
            if has_one is None or has_one[member]:
                mask = member_of(given, member, self.count)
                self.mask_codec.pack(mask, rows.action_mask, member)
            else:
                rows.action_mask[member] = True
        rows.has_action_mask[0] = True

    def _add_infos(self, index: int, infos: Any, members: list[int], final: bool) -> None:
        if not members:
            return
        if isinstance(infos, Mapping):
            keys = None if final else self.info_keys
            each = split_infos(infos, keys, members, self.count)
        else:  # Gymnasium 0.29's final infos
            each = [infos[member] for member in members]
        for member, info in zip(members, each, strict=True):
            self.infos.add(index * self.count + member, info, final)


def asynchronous_error(env: Any) -> InputError:
    return InputError(
        f"{type(env).__name__} steps only some of its members at a time. Leave out its batch_size; "
        "for a pool, build several and give vecenv the batch_size"
    )


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """The env's own `action_masks`, or its members' if it can call those."""
    if method := mask_method(env):
        return method
    inner = layers(env)[-1]
    if (
        not _BEFORE_1_0
        and hasattr(inner, "env_fns")
        and all(inner.call("has_wrapper_attr", "action_masks"))
    ):
        return partial(inner.call, "action_masks")
    return None
