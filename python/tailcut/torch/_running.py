"""A sampler's native side, and the last pass over it."""

from dataclasses import dataclass

from tailcut import _native
from tailcut._options import LoaderOptions
from tailcut.torch._consumer import Consumer
from tailcut.torch._state import State


@dataclass
class Pass:
    """It is kept after it has ended or was left."""

    epoch: int
    indices: _native.Indices
    consumer: Consumer | None
    drawn: int = 0
    exhausted: bool = False
    origin: State | None = None
    """Where it began, unless that was the epoch's top."""
    recorded: State | None = None
    """What Accelerate's load_state had found before it."""

    def consumed(self, unused: int = 0) -> int | None:
        """The samples trained on, or None for all that were drawn."""
        if self.consumer is None:
            return None
        return self.consumer.consumed(self.drawn, self.exhausted, unused)

    def was_a_peek(self) -> bool:
        """Whether it was left after one batch at most."""
        if self.consumer is None:
            return not self.exhausted and self.drawn <= 1
        ended = self.consumer.has_ended(self.exhausted)
        return not ended and self.consumer.trained(self.exhausted) <= 1

    def was_left(self) -> bool:
        """Whether its loop stopped short of the end."""
        if self.was_a_peek():
            return True
        try:
            consumed = self.consumed()
        except ValueError:
            return True
        return not (self.exhausted and consumed is None) and not self.indices.state(consumed)[1]


@dataclass
class Running:
    """It belongs to one process."""

    process: object
    settings: LoaderOptions
    loader: _native.Loader
    last: Pass | None = None

    def stop(self) -> None:
        if self.last is not None:
            self.last.indices.stop()
