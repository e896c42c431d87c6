"""JitEnv: an env in plain Python, which Numba compiles into a port.

What needs no Numba:

- env.py: the base class.
- definition.py: reads and checks what a subclass declares.
- fields.py: a state, an observation or an action as the uncompiled methods see it.
- python_env.py and python_games.py: `as_python`.
- sources.py: finds all that the methods read, and digests it.

What does:

- port.py: makes the port, from code that cache.py has kept or that compiler/ makes.
"""
