"""Anonymous files: the shared block, the control block, and each worker's message file.

A message lies in a file rather than passing through a socket, so a writer never waits for a reader.
No size of message can deadlock, and a death or a Ctrl-C never leaves half of one to be read.
"""

import os
import tempfile


def anonymous_file(name: str) -> int:
    """A file with no name: /dev/shm's size does not limit it, and a kill leaks nothing."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(f"vecenv-{name}")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def write(fd: int, message: bytes) -> int:
    done = os.pwrite(fd, message, 0)
    while done < len(message):
        done += os.pwrite(fd, memoryview(message)[done:], done)
    return done


def read(fd: int, length: int) -> bytes:
    message = os.pread(fd, length, 0)
    while len(message) < length and (more := os.pread(fd, length - len(message), len(message))):
        message += more
    return message
