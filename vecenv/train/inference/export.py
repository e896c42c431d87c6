"""Writes an agent as one ONNX graph, from raw observations to the env's own actions."""

import contextlib
import copy
import importlib.util
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from vecenv.config.launch import make_envs
from vecenv.config.names import PARTS, is_unnamed
from vecenv.config.trust import check_names
from vecenv.errors import InputError
from vecenv.rows import masks
from vecenv.rows.nodes import Leaf, TextLeaf
from vecenv.train.inference.agent import Agent, file_of, is_trusted, parts_of, team_of
from vecenv.train.inference.onnx_names import name_inputs_and_outputs, require_valid, unique_names
from vecenv.train.inference.raw_policy import bounds_differ
from vecenv.train.model.cores.own import OwnCore
from vecenv.train.model.decoding import BoxLeaf
from vecenv.train.model.features import Feature, Ids, Vector, leaf_key
from vecenv.train.model.policy import Policy
from vecenv.train.runtime.transfer import torch_dtype
from vecenv.train.saving.folder import write_atomically

_EXAMPLE_ROWS = 3


def export(
    agent: Agent, path: str | os.PathLike[str], *, team: str | None = None
) -> dict[str, list[str]]:
    """Write the agent as an ONNX file that needs neither vecenv nor torch.

    Its inputs are each observation key by name ("obs" for a lone array), raw and with any number
    of rows; "action_mask" if the env gave masks; and "state", which is zeros where an episode
    begins. Its outputs are the likeliest "action" ("action.KEY" for each part of a Dict or Tuple)
    and "next_state". Nested keys are joined by dots. An observation key whose name is taken gets
    "obs." in front, so the key "state" is the input "obs.state".

    Where agents have Discrete actions of unequal sizes, "action_mask" is as wide as the largest. It
    must be false for the choices that a row's agent lacks, even if the env gives no masks. A row
    whose mask is all false gets the first choice.

    The graph must pass onnx's checker before it is written. If export fails, `path` is untouched.

    Args:
        agent: From `train` or `load_agent`.
        path: The file to write.
        team: Whose policy to write, if it was trained with `teams`.

    Returns:
        The names of the "inputs" and of the "outputs".

    Raises:
        InputError: A package is missing, or the spaces or your own module cannot be exported.
    """
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise InputError("export needs two packages: pip install onnx onnxscript")
    if not Path(path).parent.is_dir() or Path(path).is_dir():
        raise InputError(f"cannot save {path}: it must name a file in a folder that exists")
    policy = parts_of(agent)[1][team_of(agent, team)]
    graph = _Graph(copy.deepcopy(policy).cpu().eval(), _has_masks(agent, policy))
    examples = graph.examples()
    rows = torch.export.Dim("rows")
    try:
        with _quietly(), _symbolic_len(graph), torch.no_grad():
            program = torch.onnx.export(
                graph,
                (list(examples.values()),),
                dynamic_shapes=([{0: rows}] * len(examples),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export this network: {cause}") from error
    assert program
    name_inputs_and_outputs(program.model.graph, list(examples), graph.outputs)
    model = program.model_proto
    if any(x.type.tensor_type.shape.dim[0].dim_value for x in model.graph.input):
        raise InputError(
            "your own module fixes the number of rows when it is exported: it may have no "
            "Python loop or condition over rows"
        )
    for node in model.graph.node:
        del node.metadata_props[:]  # tracebacks, with this machine's paths
    require_valid(model, list(examples), graph.outputs)
    write_atomically(Path(path), model.SerializeToString())
    return {"inputs": list(examples), "outputs": graph.outputs}


def _has_masks(agent: Agent, policy: Policy) -> bool:
    """Format 3 and before did not record it, so the env is asked."""
    config = parts_of(agent)[0]
    if policy.has_masks is not None or not policy.actor.num_logits:
        return bool(policy.has_masks)
    if is_unnamed(config.env):
        raise InputError(
            "this checkpoint does not say whether its env gives action masks: resume it for one "
            "update, and export that"
        )
    check_names(config, file_of(agent) or "", own=PARTS, trust=is_trusted(agent))
    one = {"vec": "serial", "num_envs": 1, "env_batch_size": None, "timeout": None}
    with make_envs(config.updated(one)) as envs:
        return envs.reset(seed=0).action_mask is not None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own internals, and on packages that this does not need."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _symbolic_len(graph: nn.Module) -> Iterator[None]:
    """Python's `len` must return an int, so in a user's module it would fix the number of rows."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    sources = {type(module).__module__ for module in graph.modules()}
    with contextlib.ExitStack() as stack:
        for name in sources:
            if name.partition(".")[0] not in ("torch", "vecenv") and name in sys.modules:
                stack.enter_context(
                    mock.patch.object(sys.modules[name], "len", length, create=True)
                )
        yield


class _Graph(nn.Module):
    """Agent.act in torch alone: the features, the policy and the decoder."""

    def __init__(self, policy: Policy, has_masks: bool) -> None:
        super().__init__()
        self.policy, self.has_masks = policy, has_masks
        if policy.features.layout.varies:
            raise InputError("a Sequence, Graph or OneOf observation cannot be exported")
        self.keys = [leaf_key(part.leaf) for part in policy.features.parts]
        for part in policy.features.parts:
            if isinstance(part.leaf, TextLeaf):
                raise InputError(
                    f"{part.leaf.name} is a string, which an ONNX graph cannot hash. Train "
                    f"without it: --drop-keys {part.leaf.key}"
                )
        if bounds_differ(list(policy.slots)) and not policy.joint_bounds:
            raise InputError("the agents' actions have different bounds, and a graph has only one")
        self.decoders = policy.decoder([]).leaves
        actions = [".".join(["action", *map(str, x.leaf.path)]) for x in self.decoders]
        self.outputs = [*unique_names(actions, (), "action."), "next_state"]
        # A mask in the observation, in any dtype, is one input for both purposes.
        sizes = {leaf_key(x.leaf): np.prod(x.leaf.shape) for x in policy.features.parts}
        self.mask_in_obs = has_masks and sizes.get(masks.KEY) == policy.actor.num_logits
        # An observation may itself be called "state", or "action" in the env's own words.
        reserved = ["state", *self.outputs]
        if has_masks and not self.mask_in_obs:
            reserved.append(masks.KEY)
        self.names = unique_names(self.keys, reserved, "obs.")

    def examples(self) -> dict[str, Tensor]:
        rows, policy = _EXAMPLE_ROWS, self.policy
        inputs = {
            name: torch.from_numpy(np.zeros((rows, *part.leaf.shape), part.leaf.dtype))
            for name, part in zip(self.names, policy.features.parts, strict=True)
        }
        if self.has_masks and not self.mask_in_obs:
            inputs[masks.KEY] = torch.ones(rows, policy.actor.num_logits, dtype=torch.bool)
        state = policy.initial_state(rows)
        if isinstance(policy.core, OwnCore) or not policy.core.remembers:
            state = torch.zeros(rows, state[0].numel() + 1)
        return inputs | {"state": state}

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        policy, state = self.policy, inputs[-1]
        x = policy.encoder(list(map(_read, policy.features.parts, inputs)))
        if isinstance(policy.core, OwnCore):
            # Its initial state need not be zeros, so a last column says that the episode has begun.
            memory, after = policy.core.step(x, state[:, :-1], state[:, -1] == 0)
            state = torch.cat([after, torch.ones_like(state[:, -1:])], 1)
        elif policy.core.remembers:
            memory, state = policy.core.step(x, state)
        else:
            memory, state = x, state * 0
        actor = policy.actor
        outputs = actor.out(policy.hidden_layer(x, memory)[1])
        logits, means = outputs[:, : actor.num_logits], outputs[:, actor.num_logits :]
        if self.has_masks:
            mask = inputs[self.keys.index(masks.KEY) if self.mask_in_obs else -2]
            logits = torch.where(mask.reshape(logits.shape).bool(), logits, -1e9)
        choices = (
            [part.argmax(1) for part in logits.split(actor.choices, 1)] if actor.choices else []
        )
        return *(_decode(decoder, choices, means) for decoder in self.decoders), state


def _read(feature: Feature, values: Tensor) -> Tensor:
    if isinstance(feature, Vector):
        mean, scales = feature.normalizer.moments[1], feature.normalizer.scales()
        centred = values.reshape(values.shape[0], feature.size).double() - torch.tensor(mean)
        return (centred * torch.tensor(scales)).float().clamp(-10, 10)
    if isinstance(feature, Ids):
        return feature.channels_last(values).long() - torch.tensor(feature.low)
    return values


def _decode(decoder: Any, choices: list[Tensor], means: Tensor) -> Tensor:
    leaf: Leaf = decoder.leaf
    if isinstance(decoder, BoxLeaf):
        centre, radius, low, high = (
            torch.tensor(x[0]) for x in (decoder.centre, decoder.radius, decoder.low, decoder.high)
        )
        values = means[:, decoder.columns].reshape(means.shape[0], *leaf.shape).double()
        values = torch.minimum(torch.maximum(centre + radius * values, low), high)
        values = values if leaf.dtype.kind == "f" else values.round()
    else:
        values = torch.stack(choices[decoder.columns], 1).reshape(means.shape[0], *leaf.shape)
        values = values + torch.tensor(decoder.low)
    return values.to(torch_dtype(leaf.dtype))
