"""Marks for tests that need more than the oldest dependencies, which `make portable` installs."""

import pytest

from vecenv.native.base import installed_version


def needs(package, *version):
    reason = f"needs {package} {'.'.join(map(str, version))} or later"
    return pytest.mark.skipif(installed_version(package) < version, reason=reason)


NEEDS_BABYAI = needs("minigrid", 3, 3)
NEEDS_GAMES = needs("gymnasium", 1, 0)  # as mpe2 and PettingZoo 1.25 do
