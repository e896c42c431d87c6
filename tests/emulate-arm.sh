#!/usr/bin/env bash
# Builds the extension for aarch64 and runs pytest on it under emulation, with these arguments.
# It needs Debian's mmdebstrap, gcc-aarch64-linux-gnu and qemu-user, and keeps its files in build/arm.
set -euo pipefail
cd "$(dirname "$0")/.."
arm=$PWD/build/arm
root=$arm/root

if [ ! -e "$arm/.installed" ]; then
    rm -rf "$arm"
    mkdir -p "$arm/bin"
    mmdebstrap --variant=extract --arch=arm64 --include=python3.11,libpython3.11-dev,libstdc++6 \
        bookworm "$root"
    install=("${PYTHON:-python3}" -m pip install --target "$arm/site" --python-version 3.11
        --only-binary :all: --platform=manylinux{2014,_2_{24,27,28,31,34}}_aarch64)
    # pip would give torch the dependencies that it has on this machine. Later ones are CUDA builds.
    "${install[@]}" --no-deps torch==2.9.1
    "${install[@]}" filelock fsspec jinja2 networkx sympy setuptools pettingzoo pytest pytest-timeout \
        pytest-xdist cloudpickle gymnasium minigrid msgspec numpy pillow psutil rich tomli-w
    # Workers start from sys.executable, which is this script's name, so binfmt_misc is not needed.
    cat >"$arm/bin/python" <<END
#!/bin/sh
export PYTHONHOME="$root/usr" PYTHONPATH="$arm/lib:$arm/site:\$PYTHONPATH"
exec qemu-aarch64 -cpu cortex-a72 -L "$root" -0 "\$0" "$root/usr/bin/python3.11" "\$@"
END
    chmod +x "$arm/bin/python"
    ln -s "$(command -v aarch64-linux-gnu-gcc)" "$arm/bin/cc" # the tests compile envs
    touch "$arm/.installed"
fi

rm -rf "${arm:?}/lib"
CFLAGS="-Werror -I$root/usr/include/python3.11 -idirafter $root/usr/include" \
    "$arm/bin/python" setup.py -q build --build-base "$arm" --build-lib "$arm/lib"
PATH=$arm/bin:$PATH exec "$arm/bin/python" -P -m pytest -o pythonpath="$arm/lib ." "$@"
