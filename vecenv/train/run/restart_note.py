"""How a job that torchrun has restarted finds its run again."""

import itertools
import os
from pathlib import Path

from vecenv.train.ranks.base import Ranks
from vecenv.train.saving.folder import CHECKPOINT_NAME

_calls = itertools.count()


class RestartNote:
    """The folder of one call of `train`, noted where torchrun keeps its logs of the job.

    torchrun repeats the command as it was. Its count of restarts would not do: the first try may
    have failed just because the folder holds somebody else's run.
    """

    def __init__(self) -> None:
        # It is JOB/attempt_N/LOCAL_RANK/error.json.
        parents = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
        name = f"vecenv-{os.environ.get('LOCAL_RANK')}-{next(_calls)}"
        self.path = parents[2] / name if len(parents) > 3 and parents[2].is_dir() else None

    def run_to_continue(self, ranks: Ranks, wanted: Path | None) -> Path | None:
        """The folder of an earlier try, if it was saved and this call asks for no other."""
        own = os.fsdecode(self.path.read_bytes()) if self.path and self.path.exists() else None
        if not (noted := next(filter(None, ranks.gather(own)), None)):
            return None
        folder = Path(noted)
        same = wanted is None or wanted == folder or (wanted.is_file() and wanted.parent == folder)
        return ranks.broadcast(folder if same and (folder / CHECKPOINT_NAME).exists() else None)

    def write(self, folder: Path) -> None:
        if self.path:
            self.path.write_bytes(os.fsencode(folder))
