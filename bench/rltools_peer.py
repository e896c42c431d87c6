"""RLtools' PPO on its own Pendulum: rltools_ppo.cpp, built on the headers in its package."""

import importlib.util
import os
import shlex
import shutil
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("rltools_ppo.cpp")
STEPS = 75 * 4 * 1024
FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffast-math", "-DRL_TOOLS_BACKEND_ENABLE_OPENBLAS")


def _headers() -> Path:
    """Found without importing the package, which would import pybind11."""
    spec = importlib.util.find_spec("rltools")
    if spec is None or spec.origin is None:
        raise SystemExit("there is no rltools: run `make bench`, or `pip install rltools`")
    return Path(spec.origin).parent / "external/rl_tools/include"


def _compiler() -> list[str]:
    """One that can link OpenBLAS."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise SystemExit(f"RLtools needs a C++ compiler, and there is no {compiler[0]}: set CXX")
    probe = subprocess.run(
        [*compiler, "-xc++", "-", "-lopenblas", "-o", os.devnull],
        input="#include <cblas.h>\nint main() {}",
        capture_output=True,
        text=True,
        check=False,
    )
    if probe.returncode:
        raise SystemExit(f"RLtools needs OpenBLAS: install libopenblas-dev\n{probe.stderr}")
    return compiler


def build(folder: Path) -> Path:
    """Compiles the program into the folder, for this processor."""
    headers, program = _headers(), folder.absolute() / SOURCE.stem
    folder.mkdir(parents=True, exist_ok=True)
    command = [*_compiler(), *FLAGS, f"-I{headers}", str(SOURCE), "-lopenblas", "-o", str(program)]
    if subprocess.run(command, check=False).returncode:
        raise SystemExit(f"{SOURCE.name}, written for rltools 2.2, does not build on {headers}")
    return program


def run(program: Path, seed: int) -> tuple[float, float]:
    """The seconds of training for STEPS on one thread, and the mean return of 100 episodes."""
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    # It can hold OpenBLAS to the kernels of an older processor.
    env.pop("OPENBLAS_CORETYPE", None)
    seconds, mean_return = subprocess.check_output([program, str(seed)], env=env).split()
    return float(seconds), float(mean_return)
