"""Lightning's checkpoints in a store.

Lightning gives a plugin only saves, loads and removals, and looks on the local disk for what
exists. So those looks are redirected too, for trainers that have this plugin.
"""

import os
import re
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from tailcut._checkpoints import Checkpoints
from tailcut._fetch import fetch, release
from tailcut._options import PathLike
from tailcut.torch import _callers as callers

# Each trainer's package, with that of its plugins.
_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_SAVE_BY_THEMSELVES = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
# With more removals than this waiting for uploads, a save waits too.
_MAX_REMOVALS = 64
_OF_A_FETCH = ("cache_dir", "cache_size", "engine", "group", "timeout", "storage_options")
_STORES = ("s3://", "s3a://", "gs://", "az://", "abfs://", "abfss://")


class CheckpointIO:
    """A plugin through which Lightning's `ModelCheckpoint` writes back, and resumes on any node.

    The store stands for ``dirpath``, and each checkpoint is named after its file, such as
    ``last.ckpt``. ``fit(ckpt_path="last")`` finds the newest there. A path that is neither in
    ``dirpath`` nor ``STORE/NAME`` is saved and loaded as without the plugin.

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
        self._options = {name: it for name, it in options.items() if name in _OF_A_FETCH}
        self._paths: dict[str, str] = {}
        """Where Lightning takes each checkpoint of this fit to be."""
        self._folders: set[str] = set()
        """Each ``dirpath``."""
        self._names: set[str] | None = None
        self._removed: list[str] = []
        """They are deleted once those that took their place are committed."""
        self._plug_in()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        """Stages it, and returns while it is uploaded."""
        if (name := self._name(path)) is None:
            _stock().save_checkpoint(checkpoint, path, storage_options)
            return
        if storage_options is not None:
            raise TypeError(
                "give storage_options= to tailcut.torch.CheckpointIO, and not to the save"
            )
        if self._paths.setdefault(name, _whole(path)) != _whole(path):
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
        """The store's checkpoint of that name, or else the file or the other store's."""
        load = partial(_stock().load_checkpoint, map_location=map_location)
        options = {} if weights_only is None else {"weights_only": weights_only}
        let_go: Callable[[Path], None]
        if (name := self._stored_name(path)) is not None:
            found, let_go = self.checkpoints.fetch(name), self.checkpoints.release
        elif os.fspath(path).startswith(_STORES) or os.path.isdir(Path(path, "_tailcut")):
            found, let_go = fetch(path, **self._options), release
        else:
            return load(path, **options)
        try:
            return load(_only_file(found), **options)
        finally:
            let_go(found)

    def fetch(self, path: PathLike) -> Path:
        """The file of a name, or of a path like ``best_model_path``, for `load_from_checkpoint`."""
        self.checkpoints.wait()
        return _only_file(self.checkpoints.fetch(self._name(path) or os.path.basename(path)))

    def remove_checkpoint(self, path: PathLike) -> None:
        """Deletes it from the store, once every checkpoint saved so far is there."""
        if (name := self._name(path)) is None:
            _stock().remove_checkpoint(path)
        else:
            self._paths.pop(name, None)
            self._removed.append(name)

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

    def _name(self, path: PathLike) -> str | None:
        """That of the checkpoint which a path stands for, if it stands for one."""
        whole = _whole(path)
        # A spawned process hands its weights back to its parent in this one.
        if whole.endswith("/.temp.ckpt"):
            return None
        folders = sorted({*self._folders, _whole(self.checkpoints.store)}, key=len, reverse=True)
        below = (whole[len(it) + 1 :] for it in folders if whole.startswith(f"{it}/"))
        # A metric's name, as in `{val/loss}`, may bring a slash.
        return next(below, "").replace("/", "-") or None

    def _has(self, name: str | None) -> bool:
        """Whether a save would replace a checkpoint."""
        if self._names is None:
            self._names = {it.name for it in self.checkpoints.list()}
        return name in self._names and name not in self._removed

    def _stored_name(self, path: PathLike) -> str | None:
        """A bare name will do too, unless it is a file's."""
        text = os.fspath(path)
        name = self._name(path) or (None if "/" in text or os.path.exists(text) else text)
        if name is None:
            return None
        self.checkpoints.wait()
        is_in_store = os.path.dirname(_whole(path)) == _whole(self.checkpoints.store)
        is_there = is_in_store or any(it.name == name for it in self.checkpoints.list())
        return name if is_there else None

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


def _whole(path: PathLike) -> str:
    return os.fspath(path).rstrip("/") if "://" in os.fspath(path) else os.path.realpath(path)


def _stock() -> Any:
    package = next(it for it in _PACKAGES.values() if it in sys.modules)
    return import_module(f"{package}.plugins").TorchCheckpointIO()


def _only_file(fetched: Path) -> Path:
    """A checkpoint that was copied to another name keeps its file's."""
    return next(fetched.iterdir()) if fetched.is_dir() else fetched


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
    plugin._folders = {_whole(folder) for folder in folders if folder}
    if path:
        # Any node may still hold the newest one, from a job that was killed.
        plugin.checkpoints.wait()
        trainer.strategy.barrier("tailcut")
    if isinstance(path, _Last):
        last = plugin._last(trainer) if trainer.is_global_zero else None
        path = trainer.strategy.broadcast(last) or path.find_locally()
    theirs(connector, path, *rest, **named)
    if path and plugin._stored_name(path):
        for saver in trainer.checkpoint_callbacks:
            state = connector._loaded_checkpoint.get("callbacks", {}).get(saver.state_key, {})
            if state.get("dirpath") and getattr(saver, "dirpath", None):
                _move(state, str(saver.dirpath))


def _move(state: dict[str, Any], folder: str) -> None:
    """Or a `ModelCheckpoint` with another folder than the last run's would disown its saves."""

    old, state["dirpath"] = str(state["dirpath"]), folder

    def moved(path: str) -> str:
        return folder + path[len(old) :] if path.startswith(old) else path

    for name in ("best_model_path", "kth_best_model_path", "last_model_path"):
        state[name] = moved(state.get(name, ""))
    state["best_k_models"] = {moved(it): to for it, to in state.get("best_k_models", {}).items()}


def _file_exists(
    plugin: CheckpointIO, _theirs: Any, _saver: Any, path: PathLike, trainer: Any
) -> Any:
    exists = trainer.is_global_zero and plugin._has(plugin._name(path))
    return trainer.strategy.reduce_boolean_decision(exists, all=False)


def _link(_plugin: CheckpointIO, _theirs: Any, trainer: Any, _path: str, link: str) -> None:
    """A store has no links."""
    trainer.save_checkpoint(link)
