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

import torch
from torch import Tensor, nn

from vecenv.config.launch import make_envs
from vecenv.config.names import PARTS, is_unnamed
from vecenv.config.trust import ONLY_IN_TRAINING, check_names
from vecenv.errors import InputError
from vecenv.train.inference.agent import Agent, file_of, is_trusted, parts_of, policy_index
from vecenv.train.inference.onnx_graph import ExportedPolicy
from vecenv.train.inference.onnx_metadata import metadata_of
from vecenv.train.inference.onnx_names import name_inputs_and_outputs, require_valid
from vecenv.train.model.policy import Policy
from vecenv.train.saving.folder import write_atomically


def export(
    agent: Agent,
    path: str | os.PathLike[str],
    *,
    team: str | None = None,
    probabilities: bool = False,
) -> dict[str, list[str]]:
    """Write the agent as an ONNX file that needs neither vecenv nor torch.

    Its inputs are each observation key by name ("obs" for a lone array), raw and with any number
    of rows; "action_mask" if the env gave masks; "reward" if the agent is fed rewards; and "state",
    which is zeros where an episode begins. Its outputs are the likeliest "action" ("action.KEY" for
    each part of a Dict or Tuple) and "next_state". Nested keys are joined by dots. An observation
    key whose name is taken gets "obs." in front, so the key "state" is the input "obs.state".

    A string's input is the int64 ids of its words, and the run's `critic_keys` have no input. The
    file's metadata says how to make those ids, and records the env, its wrappers and its spaces.

    "reward" is float32, with one entry a row: what the env paid for that row's previous action. It
    is ignored where an episode begins. A fed action needs no input, as it travels in the state.

    Where agents have Discrete actions of unequal sizes, "action_mask" is as wide as the largest. It
    must be false for the choices that a row's agent lacks, even if the env gives no masks. A row
    whose mask is all false gets the first choice.

    The graph must pass onnx's checker before it is written. If export fails, `path` is untouched.

    Args:
        agent: From `train` or `load_agent`.
        path: The file to write.
        team: Whose policy to write, if it was trained with `teams`.
        probabilities: Add a last output of that name, with each discrete choice's, laid out like
            an action mask.

    Returns:
        The names of the "inputs" and of the "outputs".

    Raises:
        InputError: A package is missing, or the spaces or your own module cannot be exported.
    """
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise InputError("export needs two packages: pip install onnx onnxscript")
    if not Path(path).parent.is_dir() or Path(path).is_dir():
        raise InputError(f"cannot save {path}: it must name a file in a folder that exists")
    config, policies = parts_of(agent)
    index = policy_index(agent, team)
    policy = policies[index]
    graph = ExportedPolicy(
        copy.deepcopy(policy).cpu().eval(), _has_masks(agent, policy), probabilities
    )
    examples = graph.examples()
    model = _trace(graph, examples)
    if policy.description.has_own_modules:
        _warn_if_one_row_differs(graph.policy)
    team_name = config.teams[index] if config.teams else None
    for key, value in metadata_of(config, policy, team_name).items():
        model.metadata_props.add(key=key, value=value)
    require_valid(model, list(examples), graph.outputs)
    write_atomically(Path(path), model.SerializeToString())
    return {"inputs": list(examples), "outputs": graph.outputs}


def _trace(graph: ExportedPolicy, examples: dict[str, Tensor]) -> Any:
    """A ModelProto for any number of rows. Its inputs have the names of the `examples`."""
    try:
        with _quietly(), _len_as_first_axis(graph), torch.no_grad():
            program = torch.onnx.export(
                graph,
                (list(examples.values()),),
                dynamic_shapes=([{0: torch.export.Dim("rows")}] * len(examples),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        if "data-dependent" in cause:
            cause = "your own module branches on a tensor's value. Use torch.where instead"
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
    return model


@contextlib.contextmanager
def _len_as_first_axis(graph: nn.Module) -> Iterator[None]:
    """Meanwhile, `len(tensor)` in a user's module means `tensor.shape[0]`.

    Python's own `len` must return an int, and so would fix the number of rows. Torch's strict
    tracer has no such fault, but refuses modules that log or that read a NumPy array.
    """
    names = {type(module).__module__ for module in graph.modules()} & sys.modules.keys()
    own = [vars(sys.modules[x]) for x in names if x.partition(".")[0] not in ("torch", "vecenv")]
    own = [namespace for namespace in own if "len" not in namespace]
    try:
        for namespace in own:
            namespace["len"] = lambda x: x.shape[0] if isinstance(x, Tensor) else len(x)
        yield
    finally:
        for namespace in own:
            namespace.pop("len", None)


@torch.no_grad()
def _warn_if_one_row_differs(policy: Policy) -> None:
    """Torch traces only the branch for several rows, and does not refuse `if len(x) == 1`."""
    results = []
    for rows in (1, 3):
        inputs = list(map(torch.from_numpy, policy.description.blank_inputs(rows)))
        x = policy.act(inputs, policy.initial_state(rows), None, None, None)
        results.append(torch.cat([x.values[:1], x.log_probs[:1], x.continuous[0]]))
    if not torch.allclose(results[0], results[1], 1e-3, 1e-4):
        warnings.warn(
            "your own module treats a lone row apart, but the file will not", stacklevel=4
        )


def _has_masks(agent: Agent, policy: Policy) -> bool:
    """Format 3 and before did not record it, so the env is asked."""
    config = parts_of(agent)[0]
    if policy.mask_use.has_masks is not None:
        return policy.mask_use.has_masks
    if not policy.actions.num_logits:
        return False
    if is_unnamed(config.env):
        raise InputError(
            "this checkpoint does not say whether its env gives action masks: resume it for one "
            "update, and export that"
        )
    check_names(
        config, file_of(agent) or "", own=[*PARTS, *ONLY_IN_TRAINING], trust=is_trusted(agent)
    )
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
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logger.setLevel(level)
