"""Builds the kernel that PufferLib's trainer needs, which the Makefile's install leaves out."""

import contextlib
import tempfile
from pathlib import Path

import pufferlib
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

if __name__ == "__main__":
    package = Path(pufferlib.__file__).parent
    source = str(package / "extensions/pufferlib.cpp")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        setup(
            ext_modules=[CppExtension("pufferlib._C", [source], extra_compile_args=["-O3"])],
            cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
            script_args=["-q", "build_ext", "--build-lib", str(package.parent)],
        )
