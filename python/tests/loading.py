"""What the tests of samplers and loaders share."""

import tailcut
from processes import eventually
from tailcut.torch import Sampler
from torch.utils.data import DataLoader

SHORT = "20ms"


def with_late(objects, late, **options):
    """A dataset that is cached but for `late`, so that a busy machine makes no other one late."""
    data = tailcut.Dataset(objects.url, hedge_budget=0, **options)
    others = sorted(set(range(objects.count)) - set(late))
    data.__getitems__(others)
    wait_until_resident(data, len(others))
    objects.hold(late)
    return data


def wait_until_resident(data, count):
    """A sample whose write is slow is handed out before the cache has it."""
    eventually(lambda: data.warm(check=True)["resident"] == count)


def release_and_cache(objects, data):
    """So that no sample is late again, as one would be that another rank is still fetching."""
    objects.release()
    data.__getitems__(range(objects.count))
    wait_until_resident(data, objects.count)


def loader_of(data, sampler=None, batch_size=4, workers=0, kind=DataLoader, **options):
    return kind(data, batch_size, sampler=sampler, num_workers=workers, collate_fn=list, **options)


def indices(batches):
    return [sample["__index__"] for batch in batches for sample in batch]


def releasing(objects, batches, after):
    """The batches, of which the first `after` must come while the store holds its samples back."""
    for step, batch in enumerate(batches, 1):
        if step == after:
            objects.release()
        yield batch


def planned(objects, epoch=0, **options):
    """The order in which a sampler serves when nothing is late."""
    # The order depends on the length alone, and keys that the store lacks leave its counts alone.
    keys = [f"absent-{index}" for index in range(objects.count)]
    data = tailcut.Dataset(f"{objects.url}-absent", keys=keys)
    sampler = Sampler(data, on_late="wait", **options)
    sampler.set_epoch(epoch)
    return list(sampler)
