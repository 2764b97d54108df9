"""The public names, which are supported for good."""

import doctest
import inspect
import tempfile

import pytest
import tailcut
import tailcut.torch

NAMES = {
    tailcut: "Cache Checkpoint Checkpoints Dataset Draft Error Loader Mix fetch release "
    "serve_metrics",
    tailcut.torch: "BatchSampler CheckpointIO ImageFolder Sampler StorageReader StorageWriter "
    "adopt prepare",
}
each_module = pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


@each_module
def test_a_module_shows_exactly_its_supported_names(module):
    shown = [name for name in public(dir(module)) if getattr(module, name) is not tailcut.torch]
    assert shown == public(module.__all__) == NAMES[module].split()


@each_module
def test_every_class_function_and_method_is_documented(module):
    things = {name: getattr(module, name) for name in public(module.__all__)}
    bare = [name for name, thing in things.items() if not thing.__doc__]
    for name, thing in things.items():
        if inspect.isclass(thing):
            # What overrides a method of PyTorch's is documented there.
            own = [m for m in public(vars(thing)) if not hasattr(super(thing, thing), m)]
            bare += [f"{name}.{m}" for m in own if not getattr(thing, m).__doc__]
    assert bare == []


@each_module
def test_the_examples_in_a_module_s_documentation_run(module, folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    failed, tried = doctest.testmod(module)
    assert failed == 0 < tried
