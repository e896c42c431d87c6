"""The lines with which a run begins: its envs, what each policy reads, and how it learns."""

from collections.abc import Sequence

from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.rows.spec import EnvKind
from vecenv.train.model.compiled_network import CompiledNetwork
from vecenv.train.model.description import image_shape
from vecenv.train.model.features import STRUCTURE, Feature, item_of, leaf_key
from vecenv.train.run.trainer import PolicyTrainer


def summary(config: Config, envs: VecEnv, trainers: Sequence[PolicyTrainer]) -> list[str]:
    lines = [_envs_line(config, envs)]
    if (ranks := trainers[0].ranks.count) > 1:
        lines.append(f"ranks: {ranks}, each with such envs")
    for trainer in trainers:
        if trainer.team:
            lines.append(f"team {trainer.team.name}: {', '.join(trainer.spec.agent_names)}")
        indent = "  " if trainer.team else ""
        lines += [indent + line for line in _policy_lines(trainer)]
    return lines


def _envs_line(config: Config, envs: VecEnv) -> str:
    engine, block = engine_of(envs), envs.buffers.obs.shape
    kind = "native envs" if engine.is_native else "envs"
    if engine.spec.kind is EnvKind.VECTOR:
        kind = f"vector envs of {envs.num_agents // envs.num_envs}"
    where = f"on {_counted(envs.num_workers, 'worker')}"
    if config.vec == "serial":
        where = "in this process"
    return (
        f"{config.env}: {envs.num_envs} {kind} {where} ({config.vec}), "
        f"block {block}, policy input {(envs.agents_per_batch, *block[2:])}"
    )


def _policy_lines(trainer: PolicyTrainer) -> list[str]:
    config, policy, features = trainer.config, trainer.policy, trainer.policy.features
    reading = _reading(features.for_actor(features.parts))
    if config.feed:
        reading += f", and the previous {' and '.join(config.feed)}"
    size = f"{policy.num_parameters:,} parameters on {policy.device}"
    lines = [f"policy: {reading}; {_memory(config)}; {size}"]
    if privileged := features.only_for_critic(features.parts):
        lines.append(f"critic: also {_reading(privileged)}")

    if isinstance(trainer.network, CompiledNetwork):
        threads = _counted(trainer.update_threads, "thread")
        lines.append(f"network: compiled for {trainer.network.instruction_set}, on {threads}")
    else:
        lines.append(f"network: torch, not compiled, because {trainer.why_not_compiled}")

    minibatch = trainer.shape.minibatch * trainer.ranks.count
    batch = trainer.shape.segments * config.segment_length * trainer.ranks.count
    lines.append(f"update: {batch:,} samples in minibatches of {minibatch:,}")
    if policy.description.has_conditioning:
        lines.append("each grid is conditioned on the text")
    return lines


def _memory(config: Config) -> str:
    if config.has_own_core:
        return f"core {config.core}"
    if not config.lstm_layers:
        return "no memory"
    return f"{config.core.upper()} {config.lstm_layers} x {config.hidden_size}"


def _reading(parts: list[Feature]) -> str:
    return ", ".join(_read_as(part) for part in map(item_of, parts) if part.kind != STRUCTURE)


def _read_as(feature: Feature) -> str:
    """The axes of a board or an image are a guess, which a user should be able to check."""
    text = f"{leaf_key(feature.leaf)} as {feature.kind}"
    if feature.kind.startswith(("board", "image")):
        channels, rows, columns = image_shape(feature)
        text += f" ({channels} channels of {rows} x {columns})"
    return text


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count > 1 else ''}"
