"""Coverage-guided fuzzing of one target, for `make fuzz`: guided.py TARGET [libFuzzer's flags]"""

import sys
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["vecenv"]):
    from tests.fuzz.targets import TARGETS, run

if __name__ == "__main__":
    import vecenv

    assert "fuzz" in vecenv._C.__file__, "this is not the instrumented extension"
    name, *flags = sys.argv[1:]
    (target,) = (target for target in TARGETS if target.__name__ == name)
    corpus = Path("build/fuzz/corpus", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for index, sample in enumerate(TARGETS[target]):
        (corpus / str(index)).write_bytes(sample)
    atheris.Setup([sys.argv[0], str(corpus), *flags], partial(run, target))
    atheris.Fuzz()
