"""Describes the C extension; everything else is in pyproject.toml."""

import sys
from glob import glob

import numpy
from setuptools import Extension, setup

if sys.platform == "win32":
    sys.exit("vecenv needs Linux or macOS. On Windows, install it in WSL: run `wsl --install`")

setup(
    ext_modules=[
        Extension(
            "vecenv._C",
            sources=sorted(glob("csrc/**/*.c", recursive=True)),
            depends=[*sorted(glob("csrc/**/*.h", recursive=True)), "vecenv/include/vecenv.h"],
            include_dirs=["csrc", "vecenv/include"],
            extra_compile_args=[
                *("-std=c11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden"),
                "-ffp-contract=off",  # the ports must round as their originals do
                # As a system folder, so that NumPy's own warnings are not ours.
                *("-isystem", numpy.get_include()),
            ],
        )
    ]
)
