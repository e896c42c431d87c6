"""Each parser that vecenv has of its own, as a function of bytes that may raise only on a fault."""

import contextlib
import functools
import io
import json
import pickle
import socket
import struct
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import gymnasium
import minigrid  # noqa: F401 (it registers its envs)
import msgspec
import numpy as np
from gymnasium import spaces

import vecenv
from vecenv import _C
from vecenv.backends.ray import link
from vecenv.backends.ray.packing import pack_rows, unpack_rows
from vecenv.cli.arguments import parse
from vecenv.config.files import read_toml
from vecenv.config.settings import Config, configure
from vecenv.errors import InputError, VecEnvError
from vecenv.native.babyai import BabyAI
from vecenv.native.minigrid import MiniGrid
from vecenv.rows.block import Block, block_bytes
from vecenv.rows.dropping import Dotted, declares
from vecenv.rows.layout import Layout
from vecenv.rows.masks import mask_codec
from vecenv.rows.plan import Plan
from vecenv.rows.spaces import difference, mask_size
from vecenv.rows.spec import build_spec
from vecenv.train.experiments.comparison import compare
from vecenv.train.experiments.tables import as_json, as_text
from vecenv.train.saving.spaces import decode_space, encode_space

SPACE = spaces.Dict(
    {
        "a": spaces.Box(-1, 1, (2, 2)),
        "a.b": spaces.Tuple([spaces.Discrete(3, start=1), spaces.Text(4)]),
        "c": spaces.Dict({"d.e": spaces.MultiDiscrete([2, 3]), "f": spaces.MultiBinary(2)}),
    }
)
VALUE = {"a": [[0, 1], [0.5, 1]], "a.b": [2, "hé"], "c": {"d.e": [1, 2], "f": [0, True]}}
LAYOUT = Layout(SPACE, "observation", 8)
SPEC = build_spec({None: (SPACE, spaces.Discrete(3))}, 1, (), 8)
PLAN = Plan(3, 3, 3)
INFO = {
    "n": {1: None, 2.5: True, "é": -(2**63)},
    "scalars": {code: np.dtype(code).type(1) for code in "?bHlefdgD"},
    "arrays": {0: np.eye(2, dtype=np.float16), 1: np.array(3), 2: np.zeros((0, 2), np.uint8)},
    "other": b"pickled",
}

HISTORY = b'[{"step": 8, "kind": "resume", "name": "gamma", "value": "0.9"}]'
LOG = b"".join(
    b'{"update": %d, "step": %d, "seconds": 0.5, "ranks": 1, "recent_return": 1.5}\n' % (n, 8 * n)
    for n in (1, 2, 3)
)
SEARCH = {"hidden_size": [32, 64], "gamma": {"low": 0.5, "high": 0.99, "log": True}}
LEVELS = [
    spec
    for spec in gymnasium.registry.values()
    if spec.entry_point in MiniGrid.levels | BabyAI.levels
]
KEYWORD_VALUES = [*range(-1, 27), 0.5, True, None, "red", "ball", [1, 1], ["goto"], ["seq", "and"]]


def encode_infos(infos):
    writer = _C.InfoWriter(None, lambda _, value: bytes(value))
    for row, info in infos.items():
        writer.add(row, info, False)
    return writer.take() or b""


def decode_infos(message):
    """Unpickling is Python's, so what would be unpickled stays bytes."""
    infos = {}
    _C.read_infos(message, 0, infos, infos, bytes)
    return infos


def info_message(data):
    try:
        infos = decode_infos(data)
    except (ValueError, TypeError):
        return
    shallow = {
        r: x for r, x in infos.items() if 0 <= r < 2**62 and type(x) is dict and depth(x) < 9
    }
    once = encode_infos(shallow)
    assert decode_infos(once).keys() == {row for row, info in shallow.items() if info}


def depth(value):
    return 1 + max(map(depth, value.values()), default=0) if type(value) is dict else 0


def from_json(data):
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def observation(data):
    """What packs, packs again to the same row after it is built."""
    codec, rows = LAYOUT.codec(), np.zeros((2, LAYOUT.nbytes), np.uint8)
    with contextlib.suppress(InputError):
        codec.pack(from_json(data), rows, 0)
        codec.pack(codec.build(rows, 0), rows, 1)
        assert rows[0].tobytes() == rows[1].tobytes()


def row_bytes(data):
    row = np.frombuffer(data.ljust(LAYOUT.nbytes)[: LAYOUT.nbytes], np.uint8).copy()
    with contextlib.suppress(UnicodeDecodeError):
        assert LAYOUT.codec().build(row, 0).keys() == SPACE.keys()


def action_mask(data):
    size = mask_size(SPACE)
    with contextlib.suppress(InputError):
        mask_codec(SPACE, size).pack(from_json(data), row := np.zeros(size, np.bool_), 0)
        assert row.view(np.uint8).max() <= 1


def blank_rows():
    return Block(np.zeros(block_bytes(SPEC, PLAN), np.uint8), SPEC, PLAN).rows_of(0)


def ray_rows(data):
    with contextlib.suppress(TypeError):  # NumPy's word for a buffer that is too short
        unpack_rows(data, blank_rows())


def saved_space(data):
    with contextlib.suppress(InputError):
        space = decode_space(from_json(data))
        assert (
            difference(space, decode_space(pickle.loads(pickle.dumps(encode_space(space)))), "")
            is None
        )


def config_file(data):
    """A config that is read can be saved, and that file gives the same settings."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.toml")).write_bytes(data)
        try:
            config = Config().updated(read_toml(path))
        except InputError:
            return
        path.write_text(config.to_toml(), encoding="utf-8")
        assert repr(Config().updated(read_toml(path))) == repr(config)


def search_table(data):
    with contextlib.suppress(InputError):
        configure({"search": from_json(data)}).to_toml()


def run_folder(data):
    """A run's history.json, a form feed, and its metrics.jsonl, compared with a whole run."""
    with tempfile.TemporaryDirectory() as parent, contextlib.suppress(InputError):
        for seed, files in enumerate([HISTORY + b"\f" + LOG, data]):
            (folder := Path(parent, f"seed-{seed}")).mkdir()
            history, _, log = files.partition(b"\f")
            (folder / "config.toml").write_text(f"seed = {seed}")
            (folder / "history.json").write_bytes(history)
            (folder / "metrics.jsonl").write_bytes(log)
        comparison = compare([Path(parent)], "recent_return")
        as_text(comparison).encode()
        json.loads(as_json(comparison))


def ray_reply(data):
    """A reply is handed on only once it is whole, and holds the bytes that were sent."""
    ours, theirs = socket.socketpair()
    with ours, theirs, mock.patch.object(link, "connect", return_value=ours):
        parent = link.ParentEnd(None)
        theirs.sendall(data[:4096])
        theirs.close()
        with contextlib.suppress(ConnectionError):
            while (reply := parent.receive()) is None:
                pass
            message, rows = map(bytes, reply)
            assert data.startswith(struct.pack("<QQ", len(message), len(rows)) + message + rows)


@functools.cache
def snapshot_envs():
    """Some envs, their first snapshot, and the batch after one more step."""
    envs = vecenv.make("CartPole-v1", 2, backend="serial", native=True)
    envs.reset(seed=1)
    return envs, envs.snapshot(), envs.step([0, 1])


def snapshot(data):
    """Whatever is restored plays as the original does. One with the right checksum is trusted."""
    envs, _, expected = snapshot_envs()
    try:
        given = msgspec.msgpack.decode(data)
    except (ValueError, TypeError, RecursionError):
        return
    with contextlib.suppress(InputError):
        envs.restore(given)
        assert np.array_equal(envs.step([0, 1]).obs, expected.obs)


def level_keywords(data):
    """The first byte chooses a level of MiniGrid or BabyAI, and each other a keyword's value.

    An original may refuse a value with any exception, so this finds only crashes and hangs.
    """
    spec = LEVELS[data[0] % len(LEVELS)] if data else LEVELS[0]
    keywords = (MiniGrid.levels | BabyAI.levels)[spec.entry_point].keywords
    pairs = zip((*keywords, "max_steps", "agent_view_size"), data[1:], strict=False)
    kwargs = {name: KEYWORD_VALUES[x] for name, x in pairs if x < len(KEYWORD_VALUES)}
    with (
        contextlib.suppress(VecEnvError),
        vecenv.make(spec.id, 1, backend="serial", native=True, env_kwargs=kwargs) as envs,
    ):
        envs.reset(seed=len(data))
        for byte in data[:64]:
            envs.step([byte % envs.single_action_space.n])


def command_line(data):
    words = data.decode(errors="replace").replace("\0", "").split()
    if not any("config" in word for word in words):  # which would read any file
        with contextlib.suppress(InputError, SystemExit), contextlib.redirect_stdout(io.StringIO()):
            parse(words)


def dotted_key(data):
    text = data.decode(errors="replace")
    for path in Dotted(text).readings(SPACE):
        assert ".".join(map(str, path)) == text
        assert not declares(SPACE, path) or text in ("a", "a.b", "c", "c.d.e", "c.f")


# Each with inputs to start from.
TARGETS = {
    info_message: [encode_infos({2: INFO}), encode_infos({0: {"a": 1}, 1: {"b": "c"}})],
    observation: [json.dumps(VALUE).encode()],
    row_bytes: [bytes(LAYOUT.nbytes)],
    action_mask: [
        b'{"a.b": [[1, 0, 1], null], "c": {"d.e": [[1, 1], [0, 0, 1]], "f": [true, false]}}'
    ],
    ray_rows: [pack_rows(blank_rows())],
    saved_space: [
        json.dumps(encode_space(SPACE)).encode(),
        b'{"kind": "Box", "shape": [], "dtype": ",i"}',
    ],
    config_file: [
        Config(env_kwargs={"a": [(1, None), {2: 2.5}]}, search=SEARCH).to_toml().encode(),
    ],
    search_table: [json.dumps(SEARCH).encode()],
    run_folder: [HISTORY + b"\f" + LOG],
    ray_reply: [struct.pack("<QQ", 2, 3) + b"abcde"],
    snapshot: [msgspec.msgpack.encode(snapshot_envs()[1])],
    level_keywords: [bytes([100, 9, 4, 3])],
    command_line: [
        b'--mode eval --num_envs=4 --env-kwargs {"a":1} --drop-keys a.b --no-native',
        b"--seeds 1 2 --feed action --env-kwargs {1:(2,null)} --wrappers a:b",
    ],
    dotted_key: [b"c.d.e", b"a.b.0"],
}


def run(target, data):
    with warnings.catch_warnings(action="ignore"):
        target(data)
