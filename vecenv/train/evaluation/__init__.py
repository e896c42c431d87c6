"""Measuring and filming a trained agent.

- evaluate.py: `evaluate`, its settings and its result. Start here.
- matches.py: steps the envs with the agent's actions, and any opponent's.
- quotas.py: decides which episodes count, and when there are enough.
- video.py: shows episodes in a window, or saves them as a film.
"""
