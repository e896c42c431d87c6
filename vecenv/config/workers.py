"""Whether native envs get worker processes.

They step faster than a worker can be signalled, so they run in the caller's process unless the user
gives a setting that is about workers.
"""

from collections.abc import Mapping
from typing import Any

_NEED_PROCESSES = ("timeout", "max_restarts")
_ABOUT_WORKERS = ("vec", "num_workers", "env_batch_size", *_NEED_PROCESSES)


def asks_for_workers(settings: Mapping[str, Any]) -> bool:
    return any(settings.get(name) for name in _ABOUT_WORKERS)


def backend_for(earlier: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Any `vec` that new settings imply for an earlier run, which may be serial only by default.

    A setting that repeats the earlier run's asks for nothing. A factory of the user's own may have
    given native envs too, which its config does not say.
    """
    changed = {name: value for name, value in settings.items() if value != earlier.get(name)}
    if not earlier["native"]:
        changed = {name: changed.get(name) for name in _NEED_PROCESSES}
    was_serial_by_default = earlier["vec"] == "serial" and not earlier["env_batch_size"]
    return {"vec": "multiprocessing"} if was_serial_by_default and asks_for_workers(changed) else {}
