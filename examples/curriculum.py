"""Lengthens a corridor whenever the agent reaches its end nine times in ten."""

from examples.corridor_env import Corridor
from vecenv.train import Run, train


class Curriculum:
    def __init__(self) -> None:
        self.level, self.raised_at = 1, 0

    def __call__(self, run: Run) -> None:
        # The rate is over at most 200 episodes, so after that many it is this level's alone.
        settled = run.metrics["episodes"] >= self.raised_at + 200
        if settled and run.metrics["success_rate"] > 0.9:
            self.level, self.raised_at = self.level + 1, run.metrics["episodes"]
            run.envs.set_attr("level", self.level)
        run.log(level=self.level)
        if self.level == 6:
            run.stop()


if __name__ == "__main__":
    train(Corridor, callback=Curriculum(), hidden_size=32, total_timesteps=300_000)
