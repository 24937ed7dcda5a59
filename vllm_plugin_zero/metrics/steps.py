"""The raw records that metrics are computed from."""

from typing import NamedTuple

from vllm_plugin_zero.engine.work import Row


class Step(NamedTuple):
    """A stock step or a burst. Times are seconds of the host's `perf_counter`."""

    launched: float
    launch_seconds: float
    done: float  # When its output reached the engine.
    device_start: float | None
    device_seconds: float | None
    encoder_seconds: float | None
    kv_blocks: int
    # A burst of recorded rounds. In other steps the host launches each kernel, so
    # their device time includes waits for the host.
    replayed: bool
    rows: list[Row]

    @property
    def is_prefill(self) -> bool:
        return any(row.is_prefill for row in self.rows)

    @property
    def rounds(self) -> int:
        return max(row.rounds for row in self.rows)

    def shifted(self, seconds: float) -> "Step":
        """The step on a clock that is `seconds` ahead."""
        start = None if self.device_start is None else self.device_start + seconds
        return self._replace(
            launched=self.launched + seconds, done=self.done + seconds, device_start=start
        )


class Call(NamedTuple):
    """One `generate`, `chat` or `embed`."""

    started: float
    ended: float
    # By `sequence_id`: the input's length, and the output's unless it is pooled.
    lengths: dict[str, tuple[int, int | None]]


def sequence_id(engine_id: str) -> str:
    """`request/sample`, from an engine's id of the form `[sample_]request[-suffix]`."""
    sample, _, request = engine_id.partition("-")[0].rpartition("_")
    return f"{request}/{sample or 0}"
