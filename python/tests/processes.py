"""Other processes, and what the kernel says of this one."""

import json
import multiprocessing
import os
import subprocess
import sys
import sysconfig
import textwrap
import time
import traceback
from pathlib import Path

# Only a hang takes this long, however busy the machine is.
PATIENCE = 120
COMMAND = Path(sysconfig.get_path("scripts")) / "tailcut"
fork = multiprocessing.get_context("fork")


class Child:
    """A function in a forked process, which spares it the import of PyTorch."""

    def __init__(self, function, *arguments):
        self._results, sender = fork.Pipe(duplex=False)

        def run():
            try:
                sender.send((True, function(*arguments)))
            except BaseException:
                sender.send((False, traceback.format_exc()))

        self._process = fork.Process(target=run)
        self._process.start()
        self.pid = self._process.pid
        sender.close()

    def result(self):
        assert self._results.poll(PATIENCE), "the child hangs"
        returned, value = self._results.recv()
        assert returned, value
        eventually(lambda: self._process.exitcode is not None)
        assert self._process.exitcode == 0
        return value

    def kill(self):
        self._process.kill()
        self._process.join()
        self._results.close()


def eventually(condition, patience=PATIENCE / 2):
    give_up = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)
    return value


def run(*command, patience=PATIENCE, **options):
    command = [str(word) for word in command]
    return subprocess.run(command, capture_output=True, text=True, timeout=patience, **options)


def python(script, *arguments):
    return run(sys.executable, "-c", textwrap.dedent(script), *arguments)


def command_json(*arguments):
    done = run(COMMAND, *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def private_bytes():
    """Memory that this process alone has written, leaving out files that it maps to share."""
    total, private = 0, False
    with open("/proc/self/smaps") as lines:
        for name, value, *_ in map(str.split, lines):
            if not name.endswith(":"):
                private = value.endswith("p")
            elif private and name == "Private_Dirty:":
                total += int(value) << 10
    return total


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def threads():
    return len(os.listdir("/proc/self/task"))


def child_count():
    count = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            count += int(stat.read_text().rpartition(")")[2].split()[1]) == os.getpid()
        except OSError:
            continue
    return count
