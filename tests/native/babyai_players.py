"""Plays BabyAI's levels to their end: with the package's own bot, or a script where that cannot."""

import numpy as np
from minigrid.envs.babyai import KeyInBox
from minigrid.utils.baby_ai_bot import BabyAIBot, DisappearedBoxError

from tests.native.solver import DROP, PICKUP, STEPS, TOGGLE, things, ways


class GoesInCirclesError(Exception):
    pass


class Bot(BabyAIBot):
    """In a few mazes the package's bot plans for ever."""

    def replan(self, action_taken=None):
        self.searches = 0
        return super().replan(action_taken)

    def _breadth_first_search(self, *args, **kwargs):
        self.searches += 1
        if self.searches > 100:
            raise GoesInCirclesError
        return super()._breadth_first_search(*args, **kwargs)


def act_on(world, places, action):
    """The next move to the nearest of these places, and there the action."""
    moves = next((way for place, way in ways(world).items() if place in places), ())
    return moves[0] if moves else action


def places_of(world, kind):
    return [place for place, thing in things(world).items() if thing.type == kind]


def open_box_and_door(world):
    if boxes := places_of(world, "box"):
        return act_on(world, boxes, TOGGLE)
    if keys := places_of(world, "key"):
        return act_on(world, keys, PICKUP)
    return act_on(world, places_of(world, "door"), TOGGLE)


def put_down(world):
    task = world.instrs
    if not world.carrying:
        return act_on(world, task.desc_move.obj_poss, PICKUP)
    beside = [(x + dx, y + dy) for x, y in task.desc_fixed.obj_poss for dx, dy in STEPS]
    return act_on(world, [place for place in beside if not world.grid.get(*place)], DROP)


class Player:
    """A policy for check_port. This share of its actions is random, and so are all that follow in
    an episode where the bot has lost its way."""

    def __init__(self, noise=0.0):
        self.noise, self.rng = noise, np.random.default_rng(0)
        self.bots, self.last_actions = {}, {}

    def __call__(self, env):
        world = env.unwrapped
        action = self.advice(world)
        if action is None or self.rng.random() < self.noise:
            action = self.rng.integers(7)
        self.last_actions[world] = int(action)
        return int(action)

    def advice(self, world):
        if isinstance(world, KeyInBox):
            return open_box_and_door(world)
        if getattr(world, "start_carrying", False):
            return put_down(world)
        if world.step_count == 0:
            self.bots[world], self.last_actions[world] = Bot(world), None
        try:
            return self.bots[world] and self.bots[world].replan(self.last_actions[world])
        except (AssertionError, TypeError, DisappearedBoxError, GoesInCirclesError):
            self.bots[world] = None
            return None
