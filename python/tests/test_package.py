"""The wheel, as it is installed."""

import ast
import importlib.metadata
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import tailcut
from processes import COMMAND, command_json, python, run
from store import key_of

PROJECT = Path(__file__).resolve().parents[1]


def test_the_package_under_test_is_an_installed_abi3_wheel():
    package = Path(tailcut.__file__).resolve().parent
    assert PROJECT not in package.parents
    assert {"py.typed", "_native.pyi", "_native.abi3.so"} <= {p.name for p in package.iterdir()}
    assert tailcut.__version__ == importlib.metadata.version("tailcut")


def test_a_dataset_is_read_without_importing_torch(store):
    script = """
        import sys, tailcut
        print(tailcut.Dataset(sys.argv[1])[1]["__key__"], {"torch", "numpy"} & set(sys.modules))
    """
    done = python(script, store.objects(2).url)
    assert (done.stdout, done.stderr) == (f"{key_of(1)} set()\n", "")


def test_the_modules_import_each_other_in_no_circle() -> None:
    """Imports in functions, in stubs and for the type checker count too."""
    imports: dict[str, set[str]] = {}
    for path in [*PROJECT.glob("tailcut/**/*.py"), *PROJECT.glob("tailcut/**/*.pyi")]:
        module = ".".join(path.relative_to(PROJECT).with_suffix("").parts)
        used = imports[module] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                used |= {str(node.module), *(f"{node.module}.{it.name}" for it in node.names)}
            elif isinstance(node, ast.Import):
                used |= {it.name for it in node.names}
    assert "tailcut.torch._resume" in imports["tailcut.torch._sampler"]
    TopologicalSorter(imports).prepare()


def test_the_stubs_agree_with_the_native_module(folder):
    # Following the package's imports into PyTorch would take a minute, and adds nothing here.
    config = folder / "mypy.ini"
    config.write_text("[mypy]\n[mypy-torch.*]\nfollow_imports = skip\n")
    stubtest = [sys.executable, "-m", "mypy.stubtest", "--mypy-config-file", config]
    done = run(*stubtest, "tailcut._native", cwd=folder)
    assert done.returncode == 0, done.stdout


def test_the_command_shares_its_cache_with_the_package(store):
    objects = store.objects(20)
    assert command_json("warm", objects.url)["resident"] == 20
    before = objects.reads()
    assert all(map(objects.is_right, tailcut.Dataset(objects.url)))
    assert objects.reads() == before


def test_the_command_keeps_its_exit_statuses(store):
    assert tailcut.__version__ in run(COMMAND, "--version").stdout
    assert tailcut.__version__ in run(sys.executable, "-m", "tailcut", "--version").stdout
    assert run(COMMAND, "no-such-command").returncode == 2
    missing = run(COMMAND, "get", store.objects(1).url, "absent")
    assert missing.returncode == 1
    assert "absent" in missing.stderr
    assert "Traceback" not in missing.stderr


def test_the_allocator_takes_no_huge_pages_and_denies_none_to_the_process(store):
    script = r"""
        import pathlib, re, sys
        status, maps = (pathlib.Path("/proc/self", name) for name in ("status", "smaps"))
        before = re.findall("THP_enabled.*", status.read_text())
        import tailcut
        tailcut.Dataset(sys.argv[1]).__getitems__(range(64))
        resident = re.findall(r"(?s)\nRss: +(\d+).*?\nVmFlags:([^\n]*)", maps.read_text())
        print(sum(int(kib) for kib, flags in resident if " hg" in flags))
        print(re.findall("THP_enabled.*", status.read_text()) == before)
    """
    advised_kib, is_unchanged = python(script, store.objects(64, size=100_000).url).stdout.split()
    assert (int(advised_kib) < 1024, is_unchanged) == (True, "True")
