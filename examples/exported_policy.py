"""Plays CartPole with an exported agent, with neither vecenv nor torch.

python -m vecenv --env cartpole --run-dir runs/pole
python -m vecenv --mode export --checkpoint runs/pole --output pole.onnx
python examples/exported_policy.py pole.onnx
"""

import sys

import gymnasium
import numpy as np
import onnxruntime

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
