"""Hugging Face Accelerate."""

from typing import Any

from torch.utils.data import DataLoader

from tailcut.torch._sampler import Sampler


def prepare(accelerator: Any, loader: DataLoader[Any]) -> Any:
    """``accelerator.prepare(loader)``, for a loader whose `Sampler` has sharded already.

    Accelerate would run the sampler in every process and keep every Nth batch, which drops most
    of the data and cannot survive a swap. The result here still moves batches to the device,
    advances the epoch and marks its end for gradient accumulation, and may be passed to
    ``accelerator.prepare`` again.
    """
    from accelerate.data_loader import prepare_data_loader

    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if not isinstance(sampler, Sampler):
        raise TypeError("this loader has no tailcut.torch.Sampler; use accelerator.prepare")
    prepared = prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=accelerator.device_placement,
        dispatch_batches=False,
        non_blocking=accelerator.non_blocking,
        use_stateful_dataloader=accelerator.use_stateful_dataloader,
    )
    # gather_for_metrics would cut the last batch by its own idea of where the padding is.
    prepared._drop_last = True
    prepared._is_accelerate_prepared = True
    # Each pass sets the sampler's epoch from the loader's count, so that must follow the user's.
    sampler._followers.add(prepared)
    prepared.iteration = sampler.epoch
    return accelerator.prepare_data_loader(prepared)
