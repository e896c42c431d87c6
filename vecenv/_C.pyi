"""The private C extension. Its sources are in csrc/."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

_Batch = TypeVar("_Batch")
_Result = TypeVar("_Result")
_Floats = NDArray[np.float32]
_Doubles = NDArray[np.float64]
_Indices = NDArray[np.int64]
_Flags = NDArray[np.bool_]
_Moments = tuple[int, float, float]  # a count, a mean and a variance

RECYCLED_BYTES: int  # the size from which an array's memory is recycled
LARGEST_REWARD: float  # the trainer refuses a reward of a larger size
NORMALIZE_CLIP: float  # `normalize` keeps its results within this, either way
NORMALIZE_EPSILON: float  # and adds this to each variance

# ---- The engine ----

class Codec:
    """Checks a value of a space and packs it into a row of bytes, or builds one from a row."""

    def __init__(self, spec: tuple[Any, ...], nbytes: int, /) -> None: ...
    def pack(self, value: object, rows: NDArray[Any], row: int, /) -> None: ...
    def build(self, rows: NDArray[Any], row: int, /) -> Any: ...

class InfoWriter:
    """Encodes info dicts as one message, which `read_infos` decodes."""

    def __init__(
        self,
        keys: tuple[Any, ...] | None,
        dumps: Callable[[Any, Any], bytes],
        summarise: Callable[[Any], dict[Any, Any]] | None = None,
        /,
    ) -> None: ...
    def add(self, row: int, info: object, final: bool, /) -> None: ...
    def take(self) -> bytes | None:
        """Everything added since the last take, or None if that is nothing."""

class Episodes:
    """Keeps some rows' episode totals, `final_obs` and `first`. See csrc/step/episodes.h."""

    def __init__(self, rows: object, /) -> None: ...
    def clear_outcomes(self) -> None:
        """Begin a step: zero every row's reward, flags, `first` and finished episode."""
    def record(self, row: int, acted: bool, /) -> bool:
        """Count the row's reward. If it is done, end its episode at `obs` and return True."""
    def record_all(self) -> bool:
        """`record` for each row, which has acted if its `mask` is set. True if any is done."""
    def begin(self, row: int, /) -> None: ...
    def begin_where(self, chosen: NDArray[np.bool_], /) -> None: ...
    def vacate(self, row: int, /) -> None:
        """The row has no agent: clear its `mask`, `first`, `obs` and `action_mask`."""

class Stepper:
    """Steps a worker's Gymnasium envs, and fills their rows of the block."""

    def __init__(
        self,
        *,
        steps: tuple[Callable[..., Any], ...],
        resets: tuple[Callable[..., Any], ...],
        mask_methods: tuple[Callable[[], Any] | None, ...],
        mask_in_obs: bool,
        rows: object,
        current_env: NDArray[np.int64],
        infos: InfoWriter,
        conform_result: Callable[[str, int, Any], tuple[Any, ...]],
        obs: Codec,
        action: Codec,
        reward: Codec,
        terminated: Codec,
        truncated: Codec,
        action_mask: Codec,
        drop_in: bool,
        autoreset: int,
    ) -> None: ...
    def step(self) -> None: ...
    def reset(self, index: int, kwargs: dict[str, Any], /) -> None: ...

class NativeStepper:
    """Steps a worker's envs of one port, and fills their rows of the block.

    For a port's error, a method raises ValueError(text, env), where env is None if unknown.
    """

    def __init__(
        self,
        port: object,
        rows: object,
        agents: int,
        # In the order of a vecenv_batch: an array by env, an offset in it, and the leaf's bytes.
        leaves: tuple[tuple[NDArray[np.uint8], int, int], ...],
        # What changes: the states, each game's steps and turn, and each row's last info.
        by_env: tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any]],
        time_limits: NDArray[np.int64],
        default_options: NDArray[np.float64],
        # Each agent's choices, the leaf that is the mask or -1, and whether that holds floats.
        masks: tuple[NDArray[np.int64], int, bool],
        /,
    ) -> None: ...
    def init(self, index: int, parameters: NDArray[np.float64], /) -> None: ...
    def set(self, index: int, parameters: NDArray[np.float64], /) -> None: ...
    def use_generator(self, index: int, generator: np.random.BitGenerator, /) -> None: ...
    def reset(self, index: int, options: NDArray[np.float64], /) -> None: ...
    def step(self) -> None: ...

class ActionWriter:
    """Checks one leaf of a batch of actions, and writes it to the block."""

    def __init__(
        self,
        leaf: Codec,
        actions: NDArray[np.uint8],
        mask: NDArray[np.bool_],
        bounds: NDArray[np.int64],
        rows: int,
        rows_per_worker: int,
        slots: int,
        /,
    ) -> None: ...
    def write(self, values: object, workers: tuple[int, ...], /) -> bool:
        """False if the values need converting, or are not valid. Some may then be written."""

class Gatherer(Generic[_Batch]):
    """Makes a batch from some workers' rows of the block."""

    def __init__(
        self,
        batch_type: type[_Batch],
        arrays: dict[str, NDArray[Any] | None],
        only_where_done: tuple[str, ...],
        writable_as_views: tuple[str, ...],
        by_worker: dict[str, NDArray[Any]],
        has_action_mask: NDArray[np.bool_],
        rows: int,
        rows_per_worker: int,
        /,
    ) -> None: ...
    def make(self, workers: tuple[int, ...], copy: bool, /) -> _Batch:
        """The rows of these sorted workers, with no infos yet. Scattered rows are always copied."""

class Exchange(Generic[_Batch]):
    """The parent's usual send and recv with worker processes, each in one call."""

    def __init__(
        self,
        channel: ParentChannel,
        message_fds: tuple[int, ...],
        gatherer: Gatherer[_Batch],
        ready: list[int],
        infos: dict[int, list[bytes]],
        workers_per_batch: int,
        copy: bool,
        /,
    ) -> None: ...
    def send(
        self, writer: ActionWriter | None, actions: object, workers: tuple[int, ...], /
    ) -> bool:
        """Write the actions and start the workers, unless there is no writer or it declines."""
    def recv(self, seconds: float, /) -> tuple[_Batch, tuple[int, ...]] | None:
        """The next batch and its workers. None if time runs out or a message is not infos."""

class ParentChannel:
    """The parent's end of the signalling in csrc/ipc/channel.c."""

    def __init__(
        self,
        control: NDArray[np.uint8],
        wake_fd: int,
        worker_wake_fds: tuple[int, ...],
        spin_ns: int,
        cores: int,
        crowded: bool,
        /,
    ) -> None: ...
    def post(self, workers: tuple[int, ...], message_bytes: int, /) -> None: ...
    def wait(self, need: int, ready: list[int], milliseconds: int, /) -> list[tuple[int, int]]:
        """Append workers that have replied to `ready`; return (worker, size) for each message.

        Returns early on an urgent reply, a signal, or when the time is up.
        """
    def pending(self) -> dict[int, float]:
        """Workers with an uncollected request: the seconds waited for each, 0 if it has replied."""
    def forget(self, worker: int, /) -> None:
        """Clear a dead worker's slot for its replacement."""
    def stop(self) -> None: ...

class WorkerChannel:
    """A worker's end of the signalling in csrc/ipc/channel.c."""

    def __init__(
        self,
        control: NDArray[np.uint8],
        index: int,
        wake_fd: int,
        parent_wake_fd: int,
        spin_ns: int,
        cores: int,
        crowded: bool,
        /,
    ) -> None: ...
    def wait(self) -> int:
        """The next request's message size: 0 asks for a step, -1 to stop."""
    def reply(self, message_bytes: int, urgent: bool, /) -> None: ...

def load_port(library: str, symbol: str, /) -> tuple[Any, ...]:
    """The fields of `Port` in adapters/ports.py, from its handle on."""

def port_at(address: int, /) -> tuple[Any, ...]:
    """`load_port`, for a vecenv_port in memory. What it points to must last for ever."""

def holds_addresses(words: NDArray[np.uint64], /) -> bool:
    """Whether one of these is the address of memory that this process has mapped."""

def state_fields(library: str, symbol: str, /) -> list[tuple[str, str, int, int]]:
    """The name, dtype, offset and bytes of each StateField in a list."""

def minigrid_levels() -> list[str]: ...
def babyai_levels() -> list[str]: ...
def minigrid_tiles(size: int, tiles: bytes, /) -> None: ...
def map_file(fd: int, /) -> NDArray[np.uint8]: ...
def call_recycling(function: Callable[..., _Result], /, *args: Any) -> _Result:
    """`function(*args)`, whose arrays take recycled memory. It must be one of NumPy's own."""

def allow_spare_bytes(change: int, /) -> None:
    """Change how much memory may be kept for recycling. Lowering it frees all that is kept."""

def control_bytes(num_workers: int, /) -> int: ...
def start_watchdog(parent: int, closing: NDArray[np.int64], close_timeout: float, /) -> None: ...
def reach_barrier(turns: NDArray[np.int64], rank: int, turn: int, /) -> bool:
    """Put `turn` at the start of this rank's row. Whether all got so far, within about 50 ms."""

def read_infos(
    message: bytes,
    offset: int,
    infos: dict[int, Any],
    final_infos: dict[int, Any],
    loads: Callable[[bytes], Any],
    /,
) -> None: ...

# ---- The trainer: csrc/train/ ----

class ThreadPool:
    """The threads that one policy's collecting and learning share."""

    def __init__(self, threads: int, /) -> None: ...
    def times(self) -> tuple[float, _Doubles]:
        """The seconds so far of the jobs on several threads, and of each thread's work in them.

        The second is indexed by the thread, and then by the most threads that the job could use.
        """

def targets(
    threads: ThreadPool,
    rewards: _Floats,
    values: _Floats,
    next_values: _Floats,
    dones: _Flags,
    live: _Flags,
    gamma: float,
    gae_lambda: float,
    /,
) -> tuple[tuple[_Floats, _Floats], _Moments, _Moments, tuple[int, float, float, float], int]:
    """The advantages and the returns, and then the fields of `Statistics` in learn/targets.py."""

def standardise_advantages(
    threads: ThreadPool, values: _Floats, mean: float, deviation: float, /
) -> None:
    """Take off the mean and divide by the deviation, in place."""

def action_noise(
    seed: int, ids: _Indices, steps: _Indices, num_discrete: int, num_continuous: int, /
) -> tuple[_Floats, _Floats]:
    """Uniform and normal numbers for the rows `ids`, which have taken `steps[ids]` actions."""

def deal_minibatches(
    threads: ThreadPool, seed: int, update: int, epochs: int, count: int, size: int, /
) -> _Indices:
    """(epochs * count, size). Each epoch holds every number below `count * size` once."""

def add_to_hashes(threads: ThreadPool, hashes: NDArray[np.uint64], part: NDArray[Any], /) -> None:
    """Mix each sample's bytes into its hash."""

def count_visits(
    threads: ThreadPool,
    tables: NDArray[np.uint32],
    episodes: NDArray[np.uint64],
    counts: _Indices,
    rows: _Indices,
    hashes: NDArray[np.uint64],
    first: _Flags,
    live: _Flags,
    /,
) -> _Floats:
    """1 / sqrt(its count) for each live sample that is new in its episode, and else 0."""

def normalize(
    moments: _Doubles,
    constant_below: float,
    values: _Doubles,
    sums: _Doubles,
    ids: _Indices | None,
    live: _Flags,
    /,
) -> _Floats | None:
    """Standardise and clip the values, and add the live ones to `sums[ids]`. None if not finite.

    A column whose variance is less than `constant_below` becomes 0.
    """

def update_moments(moments: _Doubles, sums: _Doubles, /) -> None:
    """Add the sums to the moments, and clear them."""

def append_step(
    starts: NDArray[np.int64],
    filled: NDArray[np.int64],
    ids: NDArray[np.int64],
    stored: tuple[NDArray[Any], ...],
    values: tuple[NDArray[Any], ...],
    /,
) -> int:
    """Write each array of values to one of (segments, steps, ...), and add 1 to `filled[ids]`.

    A row's place, counted through all the steps, is its `starts + filled`. Returns the largest of
    `filled[ids]`.
    """

def amend_step(
    starts: NDArray[np.int64],
    filled: NDArray[np.int64],
    ids: NDArray[np.int64],
    stored: tuple[NDArray[Any], ...],
    values: tuple[NDArray[Any], ...],
    /,
) -> int:
    """The same, at each row's last step, or at its start if it has none. It keeps `filled`."""

def instruction_sets() -> list[str]:
    """Those of the compiled network that this machine can run, the fastest first."""

# The steps in a member of a minibatch, and then the arrays that compiled_network.py lists.
_Samples = tuple[Any, ...]
# clip_coef, vf_coef, ent_coef, and whether the loss is cloning's rather than PPO's.
_Coefficients = tuple[float, float, float, bool]
# The learning rate, the gradient's largest norm, the betas, epsilon, and the steps so far.
_Adam = tuple[float, float, tuple[float, float], float, int]

# Its (planes, rows, columns, depth), its border, its scale, its mean, and each convolution's
# filters, kernel and stride. csrc/train/network/image.h explains them.
_Image = tuple[
    tuple[int, int, int, int], int, float, _Floats | None, tuple[tuple[int, int, int], ...]
]
# One input's kind, a sample's entries and the bytes of each, how many ids each channel has, any
# image's details, and whether only the critic reads it.
_Part = tuple[str, int, int, tuple[int, ...], _Image | tuple[()], bool]

class Network:
    """The compiled network. model/compiled_network.py builds its arguments."""

    def __init__(
        self,
        parts: tuple[_Part, ...],
        width: int,
        core: str,
        layers: int,
        spectrum: _Floats | None,  # an LRU's
        choices: tuple[int, ...],
        num_continuous: int,
        weights: _Floats,
        gradient: _Floats,
        adam_mean: _Floats,
        adam_square: _Floats,
        instruction_set: str,
        threads: ThreadPool,
        /,
    ) -> None: ...
    def load(self, value_mean: float, value_std: float, only_critic: bool, /) -> None:
        """Take up changes to the weights that `step` did not make."""

    def act(
        self,
        inputs: tuple[NDArray[Any], ...],
        state: _Floats,
        first: NDArray[np.bool_] | None,
        action_mask: NDArray[np.bool_] | None,
        uniform: _Floats | None,
        normal: _Floats | None,
        threads: int,
        with_probabilities: bool,
        /,
    ) -> tuple[NDArray[Any], ...]:
        """The fields of a Decision, in order."""

    def gradient(
        self, samples: _Samples, members: _Indices, coefficients: _Coefficients, /
    ) -> tuple[tuple[float, ...], float]:
        """Write the gradient of one minibatch. Returns the loss terms, and its norm."""

    def gradient_norm(self) -> float:
        """Of the gradient as it is now."""

    def step(self, adam: _Adam, norm: float, /) -> None: ...
    def take_steps(
        self, samples: _Samples, members: _Indices, coefficients: _Coefficients, adam: _Adam, /
    ) -> tuple[tuple[float, ...], float]:
        """`gradient` and `step` for each row of `members`, until a norm is not finite.

        Returns the sums of the loss terms, and the last norm.
        """

_Report = tuple[int, bool, bool, float]

class Collector:
    """The compiled collector. collect/compiled.py builds its arguments.

    A stage reports how many live agents acted, whether any episode ended, whether any segment is
    full, and the share of its time that native envs took. For a value that cannot be learnt from it
    raises FloatingPointError(place in the batch), where -1 stands for the policy's own actions.
    """

    def __init__(
        self,
        network: Network,
        stepper: NativeStepper | None,
        is_thread_safe: bool,  # the stepper's port
        seed: int,
        threads: int,
        # The rows of the envs, of a batch and of one env, and the bytes of an observation and an
        # action.
        sizes: tuple[int, int, int, int, int],
        # Each leaf's offset, bytes and dtype's number, and the arrays of its Reader in collect.h.
        readers: tuple[tuple[int, int, int, tuple[Any, ...]], ...],
        feed: tuple[Any, ...],  # the arrays of collect.h's Feed, each of which may be None
        # The rows that `move` writes actions to, and the Columns and Bounds of collect.h.
        decoder: tuple[Any, ...],
        # The storage's segments and their length, its Segments, their inputs, starts and filled.
        storage: tuple[Any, ...],
        # For each row: its recurrent state, its count of actions, and collect.h's waiting_episodes.
        by_row: tuple[_Floats, _Indices, NDArray[np.float64]],
        /,
    ) -> None: ...
    def receive(self, *args: Any) -> _Report:
        """Store the outcome of the rows' last actions, and choose their next ones.

        The arguments are a Batch's ids, obs, mask, first, action_mask, rewards, terminated,
        truncated, final_obs, episode_returns, episode_lengths and restarted, and then whether to
        count the episodes that ended.
        """

    def take_episodes(self) -> NDArray[np.float64]:
        """The sums of the episodes counted since the last call. collect.h has the columns."""

    def decide(self) -> None:
        """Choose the next actions again, after the weights have changed."""

    def move(self, version: int, /) -> _Report:
        """Store the chosen actions, and write them as the envs take them."""

    def play(self, steps: int, version: int, /) -> _Report:
        """`decide`, and then that many native steps. Errors are as in its stepper."""
