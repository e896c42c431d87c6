"""Writes an agent as one ONNX graph, from raw observations to the env's own actions."""

import contextlib
import copy
import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vecenv.config.launch import make_envs
from vecenv.config.names import PARTS, is_unnamed
from vecenv.config.trust import check_names
from vecenv.errors import InputError
from vecenv.train.inference.agent import Agent, file_of, is_trusted, parts_of, policy_index
from vecenv.train.inference.onnx_graph import ExportedPolicy
from vecenv.train.inference.onnx_names import name_inputs_and_outputs, require_valid
from vecenv.train.model.policy import Policy
from vecenv.train.saving.folder import write_atomically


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
    policy = parts_of(agent)[1][policy_index(agent, team)]
    graph = ExportedPolicy(copy.deepcopy(policy).cpu().eval(), _has_masks(agent, policy))
    examples = graph.examples()
    # Python's `len` must return an int, so in a user's module it fixes the number of rows. Only the
    # strict tracer sees through that, but it is slower, and follows less of Python.
    model = _onnx_model(graph, examples, strict=False)
    if _has_fixed_rows(model):
        with contextlib.suppress(InputError):
            model = _onnx_model(graph, examples, strict=True)
    if _has_fixed_rows(model):
        raise InputError(
            "your own module fixes the number of rows when it is exported: it may have no "
            "Python loop or condition over rows. In place of len(x), write x.shape[0]"
        )
    for node in model.graph.node:
        del node.metadata_props[:]  # tracebacks, with this machine's paths
    require_valid(model, list(examples), graph.outputs)
    write_atomically(Path(path), model.SerializeToString())
    return {"inputs": list(examples), "outputs": graph.outputs}


def _onnx_model(graph: ExportedPolicy, examples: dict[str, Tensor], strict: bool) -> Any:
    arguments = (list(examples.values()),)
    shapes = ([{0: torch.export.Dim("rows")}] * len(examples),)
    try:
        with _quietly(), torch.no_grad():
            traced: Any = graph
            if strict:
                traced = torch.export.export(graph, arguments, dynamic_shapes=shapes, strict=True)
            program = torch.onnx.export(
                traced, arguments, dynamic_shapes=shapes, dynamo=True, verbose=False
            )
    except (torch.onnx.OnnxExporterError, RuntimeError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export this network: {cause}") from error
    assert program
    name_inputs_and_outputs(program.model.graph, list(examples), graph.outputs)
    return program.model_proto


def _has_fixed_rows(model: Any) -> bool:
    return any(x.type.tensor_type.shape.dim[0].dim_value for x in model.graph.input)


def _has_masks(agent: Agent, policy: Policy) -> bool:
    """Format 3 and before did not record it, so the env is asked."""
    config = parts_of(agent)[0]
    if (recorded := policy.mask_use.has_masks) is not None or not policy.actions.num_logits:
        return bool(recorded)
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
