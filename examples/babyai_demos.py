"""Records BabyAI's own bot as a Minari dataset, for `--demos`. It needs the extra `demos`.

python examples/babyai_demos.py --episodes 10000
vecenv --env BabyAI-GoToLocal-v0 --preset babyai --native --demos babyai/GoToLocal-v0
"""

import argparse
import string

import gymnasium
import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minigrid.utils.baby_ai_bot import BabyAIBot

# Minari cannot store MiniGrid's own space of missions. `--demos` takes any Text in its place.
MISSIONS = spaces.Text(321, charset=string.ascii_lowercase + " ,")


def play(env: gymnasium.Env, seed: int) -> EpisodeBuffer:
    obs, _ = env.reset(seed=seed)
    bot, seen, steps, ended = BabyAIBot(env), [obs], [], False
    while not ended:
        action = int(bot.replan())
        obs, reward, terminated, truncated, _ = env.step(action)
        seen.append(obs)
        steps.append((action, float(reward), terminated, truncated))
        ended = terminated or truncated
    actions, rewards, terminations, truncations = map(list, zip(*steps, strict=True))
    observations = {
        "direction": np.array([obs["direction"] for obs in seen]),
        "image": np.stack([obs["image"] for obs in seen]),
        "mission": [obs["mission"] for obs in seen],
    }
    return EpisodeBuffer(
        observations=observations,
        actions=actions,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", default="GoToLocal-v0", help="an id without its BabyAI-")
    parser.add_argument("--episodes", type=int, default=10_000)
    args = parser.parse_args()
    env = gymnasium.make(f"BabyAI-{args.level}")
    dataset = minari.create_dataset_from_buffers(
        f"babyai/{args.level}",
        [play(env, seed) for seed in range(args.episodes)],
        observation_space=spaces.Dict({**env.observation_space, "mission": MISSIONS}),
        action_space=env.action_space,
        algorithm_name="BabyAIBot",
        description=f"The bot of the minigrid package on BabyAI-{args.level}",
    )
    print(f"{dataset.id}: {dataset.total_episodes} episodes, {dataset.total_steps} steps")


if __name__ == "__main__":
    main()
