"""The Hugging Face `Trainer`, which makes its own loaders and resumes by a count of steps."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from tailcut._served import look_into
from tailcut.torch import _callers as callers
from tailcut.torch._accelerate import data_parallel_shard, prepare, read_states, restore
from tailcut.torch._batch_sampler import BatchSampler
from tailcut.torch._consumer import sampler_of
from tailcut.torch._sampler import Sampler
from tailcut.torch._skipping import counted_batch_size
from tailcut.torch._state import State

_Trainer = TypeVar("_Trainer")
_OF_EVALUATION = ("window", "window_bytes", "lookahead", "ledger")


def adopt(
    trainer: _Trainer, *, train_data: Any = None, eval_data: Any = None, **options: Any
) -> _Trainer:
    """Has a Hugging Face `Trainer` read ahead through tailcut, and returns it.

    It trains, evaluates and predicts as before, with another shuffle. Its checkpoints keep each
    rank's place, and ``resume_from_checkpoint`` serves just what was not trained on, or is refused.

    Args:
        train_data, eval_data: What the items of its datasets read, where those are of a class of
            your own: a selection or a `StackDataset` of several, or for a dict a dict of those.
        options: `Sampler`'s, such as `ledger`. The seed is by default the trainer's.
    """
    theirs: Any = trainer
    if not hasattr(theirs, "_get_dataloader"):
        raise TypeError(
            "adopt takes a Trainer of transformers 4.53 or later; Lightning's needs none"
        )
    if "_tailcut" in vars(theirs):
        raise ValueError("this trainer has been adopted already; call adopt once")
    from transformers import TrainerCallback

    if train_data is not None or theirs.train_dataset is not None:
        try:
            look_into(theirs.train_dataset if train_data is None else train_data)
        except TypeError as error:
            raise TypeError(f"{error}; adopt takes that as train_data=") from None
    theirs._tailcut = _Adoption(train_data, eval_data, options)
    theirs._get_dataloader = callers.Method(_get_dataloader, theirs)
    theirs._save_checkpoint = callers.Method(_save_checkpoint, theirs)
    hooks = {"on_train_begin": _on_train_begin, "on_step_end": _on_step_end}
    methods = {name: callers.Method(hook, theirs) for name, hook in hooks.items()}
    theirs.add_callback(type("TailcutCallback", (TrainerCallback,), methods))
    return trainer


class _Adoption:
    def __init__(self, train_data: Any, eval_data: Any, options: dict[str, Any]) -> None:
        self.train_data, self.eval_data, self.options = train_data, eval_data, options
        self.sampler: Sampler | None = None
        self.layout: dict[str, int] = {}
        """What a count of steps depends on."""
        self.state: State | None = None
        """As of the last whole step, since a checkpoint may be asked for within the next."""


class _Seeded:
    """A sampler of the trainer's, whose order depends on the seed and the epoch alone."""

    def __init__(self, sampler: Any, seed: int) -> None:
        self._sampler, self._seed, self._epoch = sampler, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        getattr(self._sampler, "set_epoch", int)(epoch)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        with torch.random.fork_rng(devices=[]):
            generator = getattr(self._sampler, "generator", None) or torch.default_generator
            generator.manual_seed(self._seed + self._epoch)
            return iter(list(self._sampler))


def _get_dataloader(trainer: Any, dataset: Any, *arguments: Any, **named: Any) -> Any:
    make: Callable[..., Any] = type(trainer)._get_dataloader
    if not (named.get("is_training") or arguments[3:4] == (True,)):
        loader = make(trainer, dataset, *arguments, **named)
        _read_ahead_for_evaluation(trainer, dataset, loader)
        return loader
    # It would have Accelerate shard the loader.
    trainer.accelerator.prepare = lambda loader: loader
    try:
        own = make(trainer, dataset, *arguments, **named)
    finally:
        del trainer.accelerator.prepare
    sampler = trainer._tailcut.sampler = _sampler(trainer, dataset, own)
    kept = ("batch_size", "drop_last", "collate_fn", "num_workers", "pin_memory", "worker_init_fn")
    kept_too = ("persistent_workers", "prefetch_factor", "multiprocessing_context", "in_order")
    settings = {name: getattr(own, name) for name in (*kept, *kept_too) if hasattr(own, name)}
    loader = prepare(trainer.accelerator, DataLoader(dataset, sampler=sampler, **settings))
    # Every checkpoint has the sampler's state.
    sampler._share.resumes_by_count = False
    return loader


def _sampler(trainer: Any, dataset: Any, own: Any) -> Sampler:
    """One with the kind of order that the trainer's `own` loader has."""
    args, adoption = trainer.args, trainer._tailcut
    if own.batch_size is None or trainer.accelerator.split_batches:
        raise ValueError(
            "tailcut cannot follow a trainer that rebalances or splits its batches; leave out "
            'train_sampling_strategy="batch_rebalance" and split_batches'
        )
    seed = args.seed if args.data_seed is None else args.data_seed
    options = {"seed": seed, "batch_size": own.batch_size, "drop_last": own.drop_last}
    order, is_whole = own.sampler, len(own.sampler) == len(dataset)
    if type(order) is SequentialSampler:
        options["shuffle"] = False
    elif type(order) is not RandomSampler or order.replacement or not is_whole:
        options.update(order=_Seeded(order, adoption.options.get("seed", seed)), shard_order=True)
    described = adoption.train_data
    data = dataset if described is None else _as_long(described, dataset, "train_data")
    return Sampler(data, **{**options, **adoption.options})


def _read_ahead_for_evaluation(trainer: Any, dataset: Any, loader: Any) -> None:
    """Its batches stay Accelerate's, so that predictions come in order and without the padding."""
    adoption = trainer._tailcut
    theirs, ours = trainer.eval_dataset, adoption.eval_data
    if isinstance(theirs, dict) and ours is not None and not isinstance(ours, dict):
        raise TypeError("eval_dataset is a dict; give eval_data= as one with the same names")
    pairs = [(theirs, ours)]
    if isinstance(theirs, dict):
        pairs = [(it, (ours or {}).get(name)) for name, it in theirs.items()]
    described = next((data for it, data in pairs if it is dataset), None)
    data = dataset if described is None else _as_long(described, dataset, "eval_data")
    try:
        look_into(data)
    except TypeError:
        if described is not None:
            raise
        return
    if not callers.is_a("DataLoaderShard", loader):
        return
    batches, (rank, ranks) = loader.batch_sampler, data_parallel_shard(trainer.accelerator)
    options = {name: it for name, it in adoption.options.items() if name in _OF_EVALUATION}
    ahead = BatchSampler(data, batches, num_replicas=ranks, rank=rank, eval=True, **options)
    for name in ("batch_size", "num_processes", "split_batches", "drop_last"):
        if hasattr(batches, name):
            setattr(ahead, name, getattr(batches, name))
    # A loader refuses another batch sampler once it is made.
    vars(loader.base_dataloader)["batch_sampler"] = ahead


def _as_long(data: Any, dataset: Any, name: str) -> Any:
    if len(data) != len(dataset):
        raise ValueError(
            f"{name} has {len(data)} items and the trainer's dataset has {len(dataset)}; select a "
            "key for each item"
        )
    return data


def _on_train_begin(trainer: Any, args: Any, state: Any, _control: Any, **given: Any) -> None:
    adoption, loader = trainer._tailcut, given["train_dataloader"]
    sampler = sampler_of(loader)
    if sampler is not adoption.sampler or sampler is None:
        raise TypeError(
            f"{type(trainer).__name__} makes its training loader by itself; give that a "
            "tailcut.torch.Sampler, or choose the order in _get_train_sampler"
        )
    each = args.gradient_accumulation_steps
    samples = sampler._share.options.batch_size * each * sampler.num_replicas
    adoption.layout = {"samples": samples, "steps": max(1, -(-len(loader) // each))}
    folder = callers.variable("resume_from_checkpoint", callers.HF_TRAINER, "_inner_training_loop")
    adoption.state = None
    if folder is not None and state.global_step > 0 and not args.ignore_data_skip:
        adoption.state = _saved_state(trainer, Path(folder), state.global_step)
        restore(sampler, adoption.state or {}, is_stateful=False)


def _saved_state(trainer: Any, folder: Path, step: int) -> State | None:
    """One from which the trainer's count of steps goes on, unless an epoch has just ended."""
    saved, now = (
        read_states(trainer.accelerator, lambda rank: _path(folder, rank)),
        trainer._tailcut.layout,
    )
    way_out = "or set ignore_data_skip=True to begin the epoch again"
    if saved is None and step % now["steps"]:
        raise ValueError(
            f"{folder} is from the middle of an epoch, and does not say which samples were trained "
            f"on; resume from an epoch's end, {way_out}"
        )
    if saved is not None and (then := saved["trainer"]) != now:
        raise ValueError(
            f"{folder} had {then['steps']} steps of {then['samples']} samples in an epoch, and "
            f"this run has {now['steps']} of {now['samples']}, so its count of steps would mean "
            "other samples; keep the data, and the product of batch size, accumulation and ranks, "
            f"{way_out}"
        )
    return saved


def _on_step_end(trainer: Any, *_: Any, **__: Any) -> None:
    adoption = trainer._tailcut
    state, size = adoption.sampler._state_for_trainer(), counted_batch_size(adoption.sampler)
    adoption.state = {**state, "batch_size": size, "trainer": adoption.layout}


def _save_checkpoint(trainer: Any, model: Any, trial: Any, *arguments: Any, **named: Any) -> Any:
    if (state := trainer._tailcut.state) is not None:
        folder = Path(
            trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}"
        )
        folder.mkdir(parents=True, exist_ok=True)
        _path(folder, trainer.accelerator.process_index).write_text(json.dumps(state))
        # So that no checkpoint is complete without every rank's file.
        trainer.accelerator.wait_for_everyone()
    return type(trainer)._save_checkpoint(trainer, model, trial, *arguments, **named)


def _path(folder: Path, rank: int) -> Path:
    return folder / f"tailcut_sampler_0_{rank}.json"
