"""Plays CartPole with an exported agent, with neither vecenv nor torch.

python -m vecenv --env cartpole --run-dir runs/balance
python -m vecenv --mode export --checkpoint runs/balance --output pole.onnx
python examples/exported_policy.py pole.onnx
"""

import sys
import zlib

import gymnasium
import numpy as np
import onnxruntime


def word_ids(text: str, width: int) -> np.ndarray:
    """What a file takes for a string, such as a mission. `width` is that input's."""
    words = text.encode().replace(b",", b" ,").split(maxsplit=width - 1)
    ids = [1 + zlib.crc32(word) % 2047 for word in words]
    return np.array(ids + [0] * (width - len(ids)), np.int64)


if __name__ == "__main__":
    session = onnxruntime.InferenceSession(sys.argv[1])
    (state_shape,) = (x.shape[1:] for x in session.get_inputs() if x.name == "state")
    env = gymnasium.make("CartPole-v1")
    obs, _ = env.reset(seed=0)
    state, total, done = np.zeros((1, *state_shape), np.float32), 0.0, False
    while not done:
        action, state = session.run(["action", "next_state"], {"obs": obs[None], "state": state})
        obs, reward, terminated, truncated, _ = env.step(action[0])
        total, done = total + float(reward), terminated or truncated
    print(f"return {total:.0f}")
