"""Networks and their parts, built without a run."""

import torch

from vecenv.rows.layout import Layout
from vecenv.train.model.description import Actions, Dense, Description
from vecenv.train.model.heads import ActionHead
from vecenv.train.model.policy import Policy


def policy_of(config, observations, actions):
    return Policy(Description(config, observations, actions))


def action_head(space, width):
    actions = Actions(Layout(space, "action", 8))
    return ActionHead(actions, Dense(width, actions.num_outputs))


@torch.no_grad()
def step(policy, inputs, state, first=None):
    """The likeliest actions, the values and the next state, from inputs in NumPy."""
    first = None if first is None else torch.from_numpy(first)
    decision = policy.act(list(map(torch.from_numpy, inputs)), state, first, None, None)
    return decision.discrete, decision.values, decision.next_state
