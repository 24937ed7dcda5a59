"""The counters behind `zero_stats`."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Stats:
    bursts: int = 0
    rounds: int = 0
    burst_tokens: int = 0
    stock_steps: int = 0
    # Stock steps that only decoded, by the reason that they were not bursts.
    fallbacks: Counter[str] = field(default_factory=Counter)
    step_kinds: Counter[str] = field(default_factory=Counter)
    proposed: int = 0
    accepted: int = 0
    # Bursts are counted on whichever thread unpacks them.
    lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            name: dict(value) if isinstance(value, Counter) else value
            for name, value in vars(self).items()
            if name != "lock"
        }
