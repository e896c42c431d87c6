"""Compiles a JitEnv with Numba. It is imported only when the cache has no code for that env.

- driver.py: the port's functions, which call the user's methods. Start here.
- program.py: compiles the user's functions, with two passes of our own.
- rewriting.py: the first pass. It puts in the constants, and adds calls of checks.py.
- constants.py: finds the values of globals, `self.SIZE`, `self.helper` and the like.
- super_opcodes.py: lets Numba read `super().step` in Python 3.12 and later.
- checks.py: checks each stored number and some operators, and widens each number that is read.
- indexing.py: checks each index, and adapts those that Numba cannot take.
- unset_locals.py: checks that a variable is set before it is read.
- views.py: the types of `self`, an observation and an action.
- memory.py: finds those in a batch of envs.
- extras.py: everyday NumPy that Numba lacks, such as `rng.choice`.
- messages.py: words Numba's errors.
"""
