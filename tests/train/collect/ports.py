"""Native envs with any spaces, whose C is written and built on the spot."""

import os
import subprocess
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium import spaces

import vecenv
from vecenv.rows.layout import Layout
from vecenv.rows.nodes import TextLeaf
from vecenv.rows.spaces import discrete_range

_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}
# Each step's reward and ending follow from every byte of the actions so far.
_SOURCE = """
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <vecenv.h>

typedef struct {{ uint32_t hash, steps, mark; }} State;

static const char *observe(const vecenv_batch *batch, size_t env) {{
    vecenv_rng *rng = batch->rngs[env];
    (void)rng;
    {observe}
    return NULL;
}}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {{
    return observe(batch, env);
}}

static const char *step(const vecenv_batch *batch) {{
    static const size_t bytes[] = {{{action_bytes}}};
    for (size_t env = 0; env < batch->count; env++) {{
        State *state = VECENV_AT(State, batch->states, env);
        for (size_t leaf = 0; leaf < sizeof bytes / sizeof *bytes; leaf++) {{
            for (size_t k = 0; k < bytes[leaf]; k++) {{
                state->hash = 31 * state->hash + VECENV_AT(uint8_t, batch->actions[leaf], env)[k];
            }}
        }}
        const int ending = vecenv_integers(batch->rngs[env], 0, 16);
        state->steps++;
        batch->rewards[env] = state->hash % 101 / 7.0 - 5;
        batch->terminated[env] = ending < 2;
        batch->truncated[env] = ending == 1 || ending == 2;
        observe(batch, env);
        {after_step}
    }}
    return NULL;
}}

static const char *init(void *state, const double *parameters) {{
    ((State *)state)->mark = parameters[0];
    return NULL;
}}

VECENV_EXPORT const vecenv_port port = {{
    .abi = VECENV_ABI,
    .state_bytes = sizeof(State),
    .observations = (const vecenv_leaf[]){{{observations}, {{0}}}},
    .actions = (const vecenv_leaf[]){{{actions}, {{0}}}},
    .parameters = (const vecenv_setting[]){{{{"mark", 0}}, {{0}}}},
    .init = init,
    .reset = reset,
    .step = step,
}};
"""


def _declared(leaves):
    return ", ".join(f'{{"{leaf.key}", "{leaf.dtype}", {leaf.nbytes}}}' for leaf in leaves)


def _writes(index, leaf):
    """C statements that fill this leaf at random."""
    if isinstance(leaf, TextLeaf):
        text = f"VECENV_AT(char, batch->obs[{index}], env)"
        yield f"memset({text}, 0, {leaf.nbytes});"
        yield f"for (int k = vecenv_integers(rng, 0, {leaf.nbytes + 1}); k--;)"
        yield f'    {text}[k] = "aab  ,\\t"[vecenv_integers(rng, 0, 7)];'
        return
    c_type = _C_TYPES.get(leaf.dtype.name, f"{leaf.dtype}_t")
    array = f"VECENV_AT({c_type}, batch->obs[{index}], env)"
    low, high = discrete_range(leaf.space) or (leaf.space.low, leaf.space.high)
    for k, (least, most) in enumerate(zip(np.ravel(low), np.ravel(high), strict=True)):
        if leaf.dtype.kind == "f":
            yield f"{array}[{k}] = vecenv_uniform(rng, {least}, {most});"
        else:
            yield f"{array}[{k}] = vecenv_integers(rng, {int(least)}, {int(most) + 1});"


def random_port(observations, actions, after_step="", **settings):
    """A factory. `after_step` is C, which has `state`, `batch` and `env`."""
    seen, done = Layout(observations, "observation", 256), Layout(actions, "action", 256)
    source = _SOURCE.format(
        observe="\n    ".join(x for at, leaf in enumerate(seen.leaves) for x in _writes(at, leaf)),
        action_bytes=", ".join(str(leaf.nbytes) for leaf in done.leaves),
        observations=_declared(seen.leaves),
        actions=_declared(done.leaves),
        after_step=after_step,
    )
    # A library is loaded once for each path.
    library = Path(f"port-{zlib.crc32(source.encode())}.so").resolve()
    command = ["cc", "-shared", "-fPIC", "-I", vecenv.get_include(), "-xc", "-", "-o", library]
    no_sanitizer = {"PATH": os.environ["PATH"]}
    subprocess.run(command, input=source, text=True, check=True, env=no_sanitizer)
    settings = {"thread_safe": True} | settings
    return partial(vecenv.NativeEnv, library, "port", observations, actions, **settings)


def plain_port(after_step=""):
    observations = spaces.Dict(place=spaces.Box(-1, 1, (2,)), tool=spaces.Discrete(3))
    return random_port(observations, spaces.Discrete(2), after_step)
