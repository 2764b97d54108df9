"""Lightning's checkpoints in a store.

Lightning gives a plugin only saves, loads and removals, and looks on the local disk for what
exists. So those looks are redirected too, for trainers that have this plugin.
"""

import os
import re
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import torch

from tailcut._checkpoints import Checkpoints
from tailcut._native import is_url
from tailcut._options import PathLike
from tailcut.torch import _callers as callers

# Each trainer's package, with that of its plugins.
_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_SAVE_BY_THEMSELVES = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
# With more removals than this waiting for uploads, a save waits too.
_MAX_REMOVALS = 64


class CheckpointIO:
    """A plugin through which Lightning's `ModelCheckpoint` writes back, and resumes on any node.

    Each checkpoint is named after its file, such as ``last.ckpt``, and nothing is written to
    ``dirpath``. ``fit(ckpt_path="last")`` finds the newest in the store.

    Args:
        store: A path, a URL, or `tailcut.Checkpoints`.
        options: Those of `tailcut.Checkpoints`.
    """

    def __init__(self, store: PathLike | Checkpoints, **options: Any) -> None:
        if isinstance(store, Checkpoints) and options:
            raise TypeError(f"give {min(options)}= to the Checkpoints")
        self.checkpoints = (
            store if isinstance(store, Checkpoints) else Checkpoints(store, **options)
        )
        self._paths: dict[str, str] = {}
        """Where Lightning takes each checkpoint of this fit to be."""
        self._folders: set[str] = set()
        self._names: set[str] | None = None
        self._removed: list[str] = []
        """They are deleted once those that took their place are committed."""
        self._plug_in()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        """Stages it, and returns while it is uploaded."""
        if storage_options is not None:
            raise TypeError(
                "give storage_options= to tailcut.torch.CheckpointIO, and not to the save"
            )
        if _is_temporary(path):
            return torch.save(checkpoint, path)
        name = _name(path)
        if self._paths.setdefault(name, os.path.abspath(path)) != os.path.abspath(path):
            raise ValueError(
                f"{self._paths[name]} and {path} would both be the checkpoint {name} in "
                f"{self.checkpoints.store}; give their ModelCheckpoints different file names"
            )
        self._removed = [other for other in self._removed if other != name]
        if self._removed and (not self.checkpoints.pending or len(self._removed) > _MAX_REMOVALS):
            self._finish()
        with self.checkpoints.save(name, overwrite=True) as draft, draft.open(name) as file:
            torch.save(checkpoint, file)
        if self._names is not None:
            self._names.add(name)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> Any:
        """The store's checkpoint of that name. Any other file is loaded as Lightning would."""
        package = next(it for it in _PACKAGES.values() if it in sys.modules)
        stock = import_module(f"{package}.plugins").TorchCheckpointIO()
        options = {} if weights_only is None else {"weights_only": weights_only}
        if not self._is_stored(path):
            return stock.load_checkpoint(path, map_location, **options)
        folder = self.checkpoints.fetch(_name(path))
        try:
            # A checkpoint that was copied to another name keeps its file's.
            return stock.load_checkpoint(next(folder.iterdir()), map_location, **options)
        finally:
            self.checkpoints.release(folder)

    def remove_checkpoint(self, path: PathLike) -> None:
        """Deletes it from the store, once every checkpoint saved so far is there."""
        if _is_temporary(path):
            return os.remove(path)
        self._paths.pop(_name(path), None)
        self._removed.append(_name(path))

    def teardown(self) -> None:
        """Waits for the uploads."""
        self._finish()
        self._paths, self._names = {}, None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._plug_in()

    def _plug_in(self) -> None:
        """Into whichever of Lightning's two packages the script uses."""
        if not (used := {ours: it for ours, it in _PACKAGES.items() if it in sys.modules}):
            raise ImportError("import lightning before tailcut.torch.CheckpointIO is made")
        for trainers, plugins in used.items():
            import_module(f"{plugins}.plugins").CheckpointIO.register(CheckpointIO)
            if trainers in sys.modules:
                _redirect_looks(trainers)

    def _finish(self) -> None:
        self.checkpoints.wait()
        while self._removed:
            try:
                self.checkpoints.delete(name := self._removed.pop())
            except FileNotFoundError:
                continue
            if self._names is not None:
                self._names.discard(name)

    def _has(self, path: PathLike) -> bool:
        """Whether a save would replace a checkpoint."""
        if self._names is None:
            self._names = {it.name for it in self.checkpoints.list()}
        return _name(path) in self._names and _name(path) not in self._removed

    def _is_stored(self, path: PathLike) -> bool:
        text = os.fspath(path)
        if os.path.dirname(text) == self.checkpoints.store:
            return True
        is_elsewhere = is_url(text) or os.path.exists(text) or _is_temporary(path)
        if is_elsewhere and os.path.dirname(os.path.abspath(text)) not in self._folders:
            return False
        self.checkpoints.wait()
        return any(it.name == _name(path) for it in self.checkpoints.list())

    def _last(self, trainer: Any) -> str | None:
        """The newest that was saved as the last, or else the newest."""
        names = [it.name for it in self.checkpoints.list() if it.state == "committed"]
        stems = {getattr(it, "CHECKPOINT_NAME_LAST", "last") for it in trainer.checkpoint_callbacks}
        patterns = [re.compile(rf"{re.escape(stem)}(-v\d+)?\.\w+") for stem in stems]
        last = [name for name in names if any(it.fullmatch(name) for it in patterns)] or names
        return f"{self.checkpoints.store}/{last[-1]}" if last else None


class _Last(str):
    """``"last"``, until the ranks can talk and agree on what that is."""

    find_locally: Callable[[], Any]


def _name(path: PathLike) -> str:
    return os.path.basename(path)


def _is_temporary(path: PathLike) -> bool:
    """As the weights are that a spawned process hands back to its parent."""
    return _name(path) == ".temp.ckpt"


def _redirect_looks(package: str) -> None:
    connector = import_module(
        f"{package}.trainer.connectors.checkpoint_connector"
    )._CheckpointConnector
    saver = import_module(f"{package}.callbacks").ModelCheckpoint
    if hasattr(connector.resume_start, "tailcut"):
        return
    _wrap(connector, "_parse_ckpt_path", lambda self, *_, **__: self.trainer, _parse_path)
    _wrap(connector, "resume_start", lambda self, *_, **__: self.trainer, _resume_start)
    _wrap(saver, "file_exists", lambda _self, _path, trainer: trainer, _file_exists)
    _wrap(saver, "_link_checkpoint", lambda trainer, *_: trainer, _link)
    saver._link_checkpoint = staticmethod(saver._link_checkpoint)


def _wrap(kind: type, name: str, trainer_of: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """`ours` is given the plugin, Lightning's own method and its arguments."""
    theirs = getattr(kind, name)

    @wraps(theirs)
    def method(*arguments: Any, **named: Any) -> Any:
        plugin = trainer_of(*arguments, **named).strategy._checkpoint_io
        plugin = getattr(plugin, "checkpoint_io", plugin)
        if not isinstance(plugin, CheckpointIO):
            return theirs(*arguments, **named)
        return ours(plugin, theirs, *arguments, **named)

    vars(method)["tailcut"] = True
    setattr(kind, name, method)


def _parse_path(
    _: CheckpointIO, theirs: Any, connector: Any, stage: Any, path: Any, *rest: Any, **named: Any
) -> Any:
    if path != "last":
        return theirs(connector, stage, path, *rest, **named)
    last = _Last(path)
    last.find_locally = lambda: theirs(connector, stage, path, *rest, **named)
    return last


def _resume_start(
    plugin: CheckpointIO, theirs: Any, connector: Any, path: Any = None, *rest: Any, **named: Any
) -> None:
    trainer = connector.trainer
    if kind := next((it for it in _SAVE_BY_THEMSELVES if callers.is_a(it, trainer.strategy)), None):
        raise TypeError(
            f"{kind} saves past any CheckpointIO; leave the plugin out, and save with "
            "tailcut.torch.StorageWriter"
        )
    folders = (getattr(it, "dirpath", None) for it in trainer.checkpoint_callbacks)
    plugin._folders = {os.path.abspath(folder) for folder in folders if folder}
    if path:
        # Any node may still hold the newest one, from a job that was killed.
        plugin.checkpoints.wait()
        trainer.strategy.barrier("tailcut")
    if isinstance(path, _Last):
        last = plugin._last(trainer) if trainer.is_global_zero else None
        path = trainer.strategy.broadcast(last) or path.find_locally()
    theirs(connector, path, *rest, **named)
    if path and plugin._is_stored(path):
        for saver in trainer.checkpoint_callbacks:
            state = connector._loaded_checkpoint.get("callbacks", {}).get(saver.state_key, {})
            if state.get("dirpath") and getattr(saver, "dirpath", None):
                _move(state, str(saver.dirpath))


def _move(state: dict[str, Any], folder: str) -> None:
    """Or a `ModelCheckpoint` with another folder than the last run's would disown its saves."""

    def moved(path: str) -> str:
        return path and os.path.join(folder, _name(path))

    state["dirpath"] = folder
    for name in ("best_model_path", "kth_best_model_path", "last_model_path"):
        state[name] = moved(state.get(name, ""))
    state["best_k_models"] = {moved(it): to for it, to in state.get("best_k_models", {}).items()}


def _file_exists(
    plugin: CheckpointIO, _theirs: Any, _saver: Any, path: PathLike, trainer: Any
) -> Any:
    exists = trainer.is_global_zero and plugin._has(path)
    return trainer.strategy.reduce_boolean_decision(exists, all=False)


def _link(_plugin: CheckpointIO, _theirs: Any, trainer: Any, _path: str, link: str) -> None:
    """A store has no links."""
    trainer.save_checkpoint(link)
