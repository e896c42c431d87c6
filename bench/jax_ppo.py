"""Recurrent PPO on gymnax's CartPole as one jitted program, with vecenv's network and loss.

It runs in a venv of its own. It neither normalises observations nor logs, which vecenv does.
"""

import time
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import optax

from bench.contenders import Timer
from bench.trainers import Shape

GAMMA, LAMBDA, CLIP, ENTROPY_WEIGHT = 0.99, 0.95, 0.2, 0.01
VALUE_WEIGHT = 0.005  # vecenv's 0.5 is in standard deviations of the returns
STEPS_A_CALL = 50_000

ENV, ENV_PARAMS = gymnax.make("CartPole-v1")
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-3, eps=1e-5))


class Actors(NamedTuple):
    env_state: Any
    obs: jax.Array
    first: jax.Array
    memory: tuple[jax.Array, jax.Array]


class Step(NamedTuple):
    obs: jax.Array
    first: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    done: jax.Array


def initial_weights(shape: Shape, key: jax.Array) -> dict[str, Any]:
    width = shape.width
    layers = {
        "encoder": (4, width, 2**0.5),
        "hidden": (width, 2 * width, 2**0.5),
        "actor": (width, 2, 0.01),
        "critic": (width, 1, 1.0),
    }
    if shape.lstm:
        layers |= dict.fromkeys(("input", "recurrent"), (width, 4 * width, 1.0))
    return {
        name: (jax.nn.initializers.orthogonal(gain)(k, (inputs, outputs)), jnp.zeros(outputs))
        for k, (name, (inputs, outputs, gain)) in zip(
            jax.random.split(key, len(layers)), layers.items(), strict=True
        )
    }


def network(weights: Any, obs: jax.Array, first: jax.Array, memory: Any) -> tuple[Any, ...]:
    """From (steps, rows, ...) to log-probabilities, values and the next memory."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[name][0] + weights[name][1]

    def lstm_step(memory: Any, inputs: Any) -> tuple[Any, jax.Array]:
        from_input, starts = inputs
        h, c = (jnp.where(starts[:, None], 0, part) for part in memory)
        i, f, g, o = jnp.split(from_input + h @ weights["recurrent"][0], 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    trunk = jax.nn.relu(dense("encoder", obs))
    if "input" in weights:
        memory, remembered = jax.lax.scan(lstm_step, memory, (dense("input", trunk), first))
        trunk += remembered
    actor, critic = jnp.split(jax.nn.relu(dense("hidden", trunk)), 2, axis=-1)
    return jax.nn.log_softmax(dense("actor", actor)), dense("critic", critic)[..., 0], memory


def log_prob_of(log_probs: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.take_along_axis(log_probs, action[..., None], axis=-1)[..., 0]


def collect(shape: Shape, weights: Any, actors: Actors, key: jax.Array) -> tuple[Actors, Step]:
    def step(actors: Actors, key: jax.Array) -> tuple[Actors, Step]:
        for_action, for_envs = jax.random.split(key)
        obs, first = actors.obs, actors.first
        (log_probs,), (value,), memory = network(weights, obs[None], first[None], actors.memory)
        action = jax.random.categorical(for_action, log_probs)
        next_obs, env_state, reward, terminated, truncated, _ = jax.vmap(ENV.step, (0, 0, 0, None))(
            jax.random.split(for_envs, shape.envs), actors.env_state, action, ENV_PARAMS
        )
        done = terminated | truncated
        taken = Step(obs, first, action, log_prob_of(log_probs, action), value, reward, done)
        return Actors(env_state, next_obs, done, memory), taken

    return jax.lax.scan(step, actors, jax.random.split(key, shape.steps))


def estimate_advantages(steps: Step, last_value: jax.Array) -> jax.Array:
    def earlier(later: Any, step: Step) -> tuple[Any, jax.Array]:
        advantage, next_value = later
        future = GAMMA * (next_value + LAMBDA * advantage)
        advantage = step.reward + jnp.where(step.done, 0, future) - step.value
        return (advantage, step.value), advantage

    return jax.lax.scan(earlier, (0 * last_value, last_value), steps, reverse=True)[1]


def loss(weights: Any, steps: Step, advantages: Any, returns: Any, memory: Any) -> jax.Array:
    log_probs, values, _ = network(weights, steps.obs, steps.first, memory)
    ratio = jnp.exp(log_prob_of(log_probs, steps.action) - steps.log_prob)
    gain = jnp.minimum(advantages * ratio, advantages * jnp.clip(ratio, 1 - CLIP, 1 + CLIP))
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    return (VALUE_WEIGHT * (values - returns) ** 2 - gain - ENTROPY_WEIGHT * entropy).mean()


def update(shape: Shape, run: Any, key: jax.Array) -> tuple[Any, jax.Array]:
    learner, before = run
    for_rollout, for_order = jax.random.split(key)
    actors, steps = collect(shape, learner[0], before, for_rollout)
    _, (last_value,), _ = network(learner[0], actors.obs[None], actors.first[None], actors.memory)
    advantages = estimate_advantages(steps, last_value)
    scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    batch = (steps, scaled, advantages + steps.value)

    def gradient_step(learner: Any, rows: jax.Array) -> tuple[Any, None]:
        weights, moments = learner
        minibatch = jax.tree.map(lambda x: x[:, rows], batch)
        gradient = jax.grad(loss)(weights, *minibatch, tuple(x[rows] for x in before.memory))
        change, moments = OPTIMIZER.update(gradient, moments)
        return (optax.apply_updates(weights, change), moments), None

    shuffle = jax.vmap(lambda key: jax.random.permutation(key, shape.envs))
    order = shuffle(jax.random.split(for_order, shape.epochs))
    learner, _ = jax.lax.scan(
        gradient_step, learner, order.reshape(-1, shape.minibatch // shape.steps)
    )
    return (learner, actors), steps.done.mean()


def trainer(shape: Shape) -> Timer:
    """Compiles it, so that what is timed is only the training."""
    updates = max(1, STEPS_A_CALL // shape.batch)

    @jax.jit
    def train(run: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        key, for_updates = jax.random.split(key)
        run, _ = jax.lax.scan(
            lambda run, key: update(shape, run, key), run, jax.random.split(for_updates, updates)
        )
        return run, key

    for_weights, for_envs, key = jax.random.split(jax.random.key(1), 3)
    weights = initial_weights(shape, for_weights)
    obs, env_state = jax.vmap(ENV.reset, (0, None))(
        jax.random.split(for_envs, shape.envs), ENV_PARAMS
    )
    memory = (jnp.zeros((shape.envs, shape.width)),) * 2
    actors = Actors(env_state, obs, jnp.ones(shape.envs, bool), memory)
    state = ((weights, OPTIMIZER.init(weights)), actors), key
    for _ in range(2):  # the second call's arguments can have other weak types, and compile again
        state = jax.block_until_ready(train(*state))

    def run(seconds: float) -> float:
        nonlocal state
        steps, started = 0, time.perf_counter()
        while (took := time.perf_counter() - started) < seconds:
            state = jax.block_until_ready(train(*state))
            steps += updates * shape.batch
        return steps / took

    return run
