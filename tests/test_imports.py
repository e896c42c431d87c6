"""What imports what."""

import ast
import importlib.util
import inspect
import sys

import pytest

import vecenv
from tests.envs import Counter
from tests.processes import ROOT, finish, script

# Each folder, or module, may import only from itself and from those before it.
TRAINER = [
    *("runtime", "ranks", "model", "metrics", "collect", "learn", "saving", "inference"),
    *("evaluation", "demos", "run", "experiments"),
]
LAYERS = [
    *("_C", "errors", "validation", "machine", "lazy"),
    *(
        "rows",
        "adapters",
        "jit",
        "native",
        "backends",
        "engine",
        "compat",
        "tools",
        "presets",
        "config",
    ),
    *(f"train.{folder}" for folder in TRAINER),
    *("train", "cli", "__main__", ""),
]


def layer(module):
    """The place in LAYERS of a dotted name inside vecenv. The last is vecenv's own."""
    parts = module.split(".")[1:]
    names = (".".join(parts[:length]) for length in (2, 1, 0))
    return LAYERS.index(next(name for name in names if name in LAYERS))


def forbidden_imports(module, source):
    imported = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.rpartition(".")[0]
            )
            imported += [f"{base}.{alias.name}" for alias in node.names]
    return [
        name
        for name in imported
        if (name.split(".")[0] == "vecenv" and layer(name) > layer(module))
        or (name.split(".")[0] == "torch" and not module.startswith("vecenv.train."))
    ]


def test_no_module_imports_from_a_later_layer_and_only_the_trainer_imports_torch():
    for path in (ROOT / "vecenv").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        assert forbidden_imports(module, path.read_text()) == [], module
        assert path.stem == "__init__" or LAYERS[layer(module)] not in ("train", ""), module


def test_the_tests_mirror_the_trainers_folders():
    for folder in ("vecenv/train", "tests/train"):
        found = {path.parent.name for path in (ROOT / folder).glob("*/*.py")}
        assert found == set(TRAINER), folder


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("vecenv.rows.block", "from vecenv.engine.pool import Pool"),
        ("vecenv.rows.block", "from ..engine import pool"),
        ("vecenv.rows.block", "def f():\n    import vecenv.adapters"),
        ("vecenv.tools.autotune", "from vecenv import make"),
        ("vecenv.train.model.policy", "from vecenv.train.learn import ppo"),
        ("vecenv.presets.tasks", "from vecenv.config.names import env_list"),
        ("vecenv.config.settings", "from torch import nn"),
    ],
)
def test_a_forbidden_import_is_found(module, source):
    assert len(forbidden_imports(module, source)) == 1


def test_the_engine_loads_no_heavy_library():
    source = "import sys; from vecenv import *; print(*{'torch', 'ray', 'rich'} & set(sys.modules))"
    assert finish(script(source)) == (0, "\n", "")


def test_a_worker_imports_nothing_of_the_parents_side(start):
    class Reporter(Counter):
        def modules(self):
            return list(sys.modules)

    (modules,) = start(Reporter).call("modules")
    unwanted = ("vecenv.engine", "vecenv.tools", "vecenv.config", "vecenv.backends.process.backend")
    assert "vecenv.backends.worker" in modules
    assert [name for name in modules if name.startswith((*unwanted, "psutil", "msgspec"))] == []


def test_every_error_class_is_exported():
    classes = inspect.getmembers(
        vecenv.errors, lambda x: inspect.isclass(x) and issubclass(x, Exception)
    )
    assert {name for name, _ in classes} == {name for name in vecenv.__all__ if "Error" in name}
    assert set(vecenv.__all__) <= set(dir(vecenv))


def test_the_gymnasium_drop_in_asks_for_a_gymnasium_with_autoreset_modes():
    code, _, err = finish(
        script("""
            import gymnasium, vecenv
            vars(gymnasium.vector).pop("AutoresetMode", None)  # as before 1.1
            vecenv.compat.GymnasiumVectorEnv
        """)
    )
    assert code == 1
    assert "pip install 'gymnasium>=1.1'" in err
