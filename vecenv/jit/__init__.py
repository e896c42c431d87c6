"""JitEnv: an env in plain Python, which Numba compiles into a port.

The class, and its Python form, which needs no Numba:

- env.py: the base class.
- definition.py: reads and checks what a subclass declares.
- fields.py: a state, an observation or an action as the uncompiled methods see it.
- python_env.py and python_games.py: `as_python`.

Its compiled form:

- port.py: makes the port, from cached code or with compiler/.
- sources.py: finds all that the methods read, and digests it.
- cache.py: keeps compiled code on disk.
- structs.py: the layout of the port's C structs.
- errors.py: gives a traceback to an exception in compiled code.
"""
