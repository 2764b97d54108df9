"""Checkpoints through exits, kills and forks."""

import multiprocessing
import shlex
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest
import tailcut
from processes import COMMAND, PATIENCE, eventually, python, run
from saving import elsewhere, files, save, states, stored
from store import SECRET
from torch.utils.data import DataLoader

# Nothing keeps the object, so it is collected long before the exit.
SAVE = """
    import atexit, gc, multiprocessing, sys, tailcut

    def save(name="step-1"):
        with tailcut.Checkpoints(sys.argv[1]).save(name) as checkpoint:
            checkpoint.write("model.bin", b"weights")
        del checkpoint
        gc.collect()
        assert "torch" not in sys.modules
"""
ENDINGS = {
    "script": "save()",
    "exit handler": "atexit.register(save)",
    **{
        method: f"""
if __name__ == "__main__":
    child = multiprocessing.get_context("{method}").Process(target=save)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""
        for method in ("fork", "spawn")
    },
}


@contextmanager
def saving(proxy, ending):
    Path("script.py").write_text(textwrap.dedent(SAVE) + ending)
    command = [sys.executable, "script.py", proxy.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as script:
        try:
            yield script
        finally:
            script.kill()


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_exit_waits_for_a_slow_store_and_says_so(proxy, ending):
    proxy.hold()
    with saving(proxy, ENDINGS[ending]) as script:
        assert f"waiting for 1 staged checkpoint to reach {proxy.url}" in script.stderr.readline()
        proxy.release()
        assert script.wait(PATIENCE) == 0
    assert stored(proxy.url) == {"model.bin": b"weights"}


@pytest.mark.parametrize(
    ("ending", "status"),
    [(ENDINGS["script"], 1), (ENDINGS["fork"], 1), ("save(); sys.exit(7)", 7)],
    ids=["script", "fork", "failing"],
)
def test_an_upload_that_fails_at_the_exit_is_loud_and_recoverable(proxy, ending, status):
    proxy.refusing = True
    with saving(proxy, ending) as script:
        said = script.communicate(timeout=PATIENCE)[1]
    assert script.returncode == status
    assert "FAILED: checkpoint step-1 is not committed" in said and "Traceback" not in said

    proxy.refusing = False
    flushed = run(COMMAND, *shlex.split(said.rpartition("run here: tailcut")[2]))
    assert flushed.returncode == 0, flushed.stderr
    assert stored(proxy.url) == {"model.bin": b"weights"}


def test_ctrl_c_at_the_exit_leaves_the_checkpoint_for_the_next_process(proxy):
    proxy.hold()
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    with saving(proxy, handler + "save()") as script:
        assert "waiting for" in script.stderr.readline()
        script.send_signal(signal.SIGINT)
        assert script.wait(PATIENCE) == 1
        assert "CUT SHORT" in script.stderr.read()
    proxy.release()
    tailcut.Checkpoints(proxy.url).close()
    assert stored(proxy.url) == {"model.bin": b"weights"}


def test_an_exit_does_not_wait_again_after_close_has_timed_out(proxy):
    proxy.hold()
    script = """
        import contextlib, sys, tailcut
        checkpoints = tailcut.Checkpoints(sys.argv[1])
        with checkpoints.save("step-1") as checkpoint:
            checkpoint.write("model.bin", b"weights")
        with contextlib.suppress(TimeoutError):
            checkpoints.close(timeout=0.01)
    """
    done = python(script, proxy.url)
    assert (done.returncode, done.stderr) == (0, "")
    proxy.release()
    tailcut.Checkpoints(proxy.url).close()
    assert stored(proxy.url) == {"model.bin": b"weights"}


def test_a_kill_with_one_file_delayed_leaves_the_last_checkpoint_whole(proxy, start):
    def train():
        checkpoints = tailcut.Checkpoints(proxy.url, keep=1, hedge_budget=0)
        for step in ("step-1", "step-2"):
            with checkpoints.save(step) as checkpoint:
                checkpoint.write(f"{step}.bin", step)
                checkpoint.write("latest", step)
            checkpoints.wait()

    proxy.hold("step-2.bin")
    child = start(train)
    eventually(lambda: proxy.stopped and proxy.answered("PUT", "/latest") == 2)
    child.kill()
    assert stored(proxy.url) == {"step-1.bin": b"step-1", "latest": b"step-1"}

    proxy.release()
    tailcut.Checkpoints(proxy.url).close()
    assert stored(proxy.url) == {"step-2.bin": b"step-2", "latest": b"step-2"}
    assert proxy.answered("PUT", "/latest") == 2
    with elsewhere(proxy.url) as other:
        assert states(other) == [("step-1", "committed"), ("step-2", "committed")]


def test_forked_workers_neither_wait_nor_upload_nor_remove_a_draft(proxy, start):
    with tailcut.Checkpoints(proxy.url) as checkpoints:
        save(checkpoints, "step-1")
        checkpoints.wait()
        proxy.hold()
        save(checkpoints, "step-2")
        with checkpoints.save("step-3") as checkpoint, checkpoint.open("model.bin") as file:
            file.write(b"before ")

            def look(_):
                return checkpoints.latest(), files(checkpoints.fetch()), checkpoints.pending

            def leave_the_blocks():
                with pytest.raises(RuntimeError, match="forked"):
                    file.write(b"child ")
                file.__exit__(None, None, None)
                checkpoint.__exit__(None, None, None)
                checkpoint.abandon()
                checkpoints.close()

            seen = list(DataLoader(range(2), num_workers=2, collate_fn=look))
            assert seen == [("step-1", {"model.bin": b"weights"}, 0)] * 2
            start(leave_the_blocks).result()
            file.write(b"after")
        proxy.release()
    assert stored(proxy.url) == {"model.bin": b"before after"}


def test_a_spawned_child_gets_the_credentials_that_were_given(proxy, monkeypatch):
    secret = {"AWS_SECRET_ACCESS_KEY": SECRET}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-but-wrong")
    with tailcut.Checkpoints(proxy.url, storage_options=secret) as checkpoints:
        save(checkpoints, "step-1")
        checkpoints.wait()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(tailcut.Checkpoints.latest, [checkpoints]) == "step-1"
