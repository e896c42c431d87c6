"""PettingZoo's board games, and MPE's spread and tag."""

import functools
from typing import Any, ClassVar

from vecenv.adapters.factories import Factory
from vecenv.errors import InputError
from vecenv.native.base import Shipped, installed_version

# Before PettingZoo 1.25, an illegal move ended a game differently.
_OLDEST_PORTED = (1, 25)


@functools.lru_cache(maxsize=64)
def _spaces(original: Any) -> dict[str, Any]:
    """The very same objects for equal envs, which a worker then need not compare."""
    agents = original.possible_agents
    return {
        "agents": agents,
        "observation_space": {agent: original.observation_space(agent) for agent in agents},
        "action_space": {agent: original.action_space(agent) for agent in agents},
    }


class Game(Shipped):
    title: ClassVar[str]
    common_keywords: ClassVar[tuple[str, ...]] = ("render_mode",)

    def _arguments(self, env: Any) -> dict[str, Any]:
        return _spaces(env)

    def _port_parameters(self, env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {}


class BoardGame(Game):
    fields = "vecenv_board_fields"

    def __init__(self, factory: Factory, spec: Any, /, **kwargs: Any) -> None:
        if installed_version("pettingzoo") < _OLDEST_PORTED:
            raise InputError(
                f"the native {self.title} has the rules of PettingZoo 1.25 and later: run "
                "`pip install --upgrade pettingzoo`, or leave out --native"
            )
        super().__init__(factory, spec, **kwargs)


class TicTacToe(BoardGame):
    title, symbol = "tictactoe", "vecenv_tictactoe"
    keywords = ("screen_height",)

    def _copy_state_to(self, original: Any) -> None:
        original.reset()  # older versions make their screen there
        original.board.squares = self._read_state("cells")[:9].tolist()


class ConnectFour(BoardGame):
    title, symbol = "connect_four", "vecenv_connect_four"
    keywords = ("screen_scaling",)

    def _copy_state_to(self, original: Any) -> None:
        original.board = self._read_state("cells").tolist()


class Particles(Game):
    fields = "vecenv_particles_fields"
    common_keywords = ("render_mode", "dynamic_rescaling")

    def _port_parameters(self, env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: kwargs[name] for name in self.keywords if name in kwargs}

    def _copy_state_to(self, original: Any) -> None:
        places = self._read_state("places").reshape(-1, 2)
        for entity, place in zip(original.world.entities, places, strict=False):
            entity.state.p_pos = place
        original.original_cam_range = self._read_state("camera_range").item()


class Spread(Particles):
    title, symbol = "simple_spread", "vecenv_spread"
    keywords = ("N", "local_ratio", "max_cycles", "terminate_on_success")


class Tag(Particles):
    title, symbol = "simple_tag", "vecenv_tag"
    keywords = (
        "num_good",
        "num_adversaries",
        "num_obstacles",
        "max_cycles",
        "terminate_on_success",
    )


# By the original's factory.
PORTS: dict[str, type[Game]] = {
    "mpe2.simple_spread.simple_spread:parallel_env": Spread,
    "mpe2.simple_tag.simple_tag:parallel_env": Tag,
    "pettingzoo.classic.connect_four.connect_four:env": ConnectFour,
    "pettingzoo.classic.tictactoe.tictactoe:env": TicTacToe,
}
