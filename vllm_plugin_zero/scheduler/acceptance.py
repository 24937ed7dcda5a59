"""Learns how many drafts are accepted, by the length of the match that they come from.

Text switches between prose and copying all the time. A match's length says which it is
now, and what a length promises changes only slowly.
"""

import numpy as np

from vllm_plugin_zero.executor.buffers import ACCEPTED, DRAFTED, MATCHED

# Matches of similar length share their counts. These are each group's shortest.
_SHORTEST = np.array([0, 1, 2, 3, 4, 6, 9, 16])
_GROUPS = np.searchsorted(_SHORTEST, np.arange(_SHORTEST[-1] + 1), "right") - 1
# How often a draft is right after so many matching tokens, in answers of large models.
_MATCHED, _RIGHT = (0, 1, 2, 4, 8, 16), (0.06, 0.25, 0.42, 0.6, 0.78, 0.92)
# A drafter's model or a grammar may know the next token without any match.
_RIGHT_WITHOUT_MATCH = 0.5
# Acceptance is averaged over about this many rounds, and the mix of matches over fewer.
_MEMORY_ROUNDS, _MIX_MEMORY_ROUNDS = 16, 12
# Without news, counts return to the prior over about this many rounds.
_STALE_ROUNDS = 500


class Acceptance:
    def __init__(self, most_drafts: int, needs_match: bool) -> None:
        # These three are [group, draft].
        prior = np.interp(_SHORTEST[:, None] + np.arange(most_drafts), _MATCHED, _RIGHT)
        self._prior = prior if needs_match else prior.clip(_RIGHT_WITHOUT_MATCH)
        self._reached, self._accepted = np.ones_like(prior), self._prior.copy()
        self._mix = np.zeros(len(_SHORTEST))
        self._mix[slice(None) if needs_match else 0] = 1
        self._estimate()

    def by_match(self) -> np.ndarray:
        """[match length, drafts]: the tokens that a request gains in a round."""
        return self._tokens[_GROUPS]

    def observe(self, log: np.ndarray, attended: list[int]) -> None:
        """Learn from a burst's [requests, rounds, counts] log."""
        requests, rounds = log.shape[:2]
        passes = log[np.arange(rounds) < np.array(attended)[:, None]]
        groups = _GROUPS.take(passes[:, MATCHED], mode="clip")
        self._mix *= (1 - 1 / _MIX_MEMORY_ROUNDS) ** (len(passes) / requests)
        self._mix += np.bincount(groups, minlength=len(self._mix)) / requests
        stale = 1 - (1 - 1 / _STALE_ROUNDS) ** rounds
        self._reached += stale * (1 - self._reached)
        self._accepted += stale * (self._prior - self._accepted)
        if passes[:, DRAFTED].any():
            accepted, drafted = passes[:, ACCEPTED, None], passes[:, DRAFTED, None]
            draft = np.arange(self._prior.shape[1])
            members = np.eye(len(self._mix))[groups]
            reached = members.T @ ((accepted >= draft) & (drafted > draft))
            # Forget a draft's counts only by the rounds that reached it.
            kept = (1 - 1 / _MEMORY_ROUNDS) ** (reached / requests)
            self._reached = self._reached * kept + reached
            self._accepted = self._accepted * kept + members.T @ (accepted > draft)
        self._estimate()

    def _estimate(self) -> None:
        survival = np.cumprod(self._accepted / self._reached, axis=1)
        self._tokens = np.ones((len(survival), survival.shape[1] + 1))
        self._tokens[:, 1:] += survival.cumsum(axis=1)
        # By the number of drafts, for the recent mix of matches.
        self.tokens: list[float] = (self._mix @ self._tokens / self._mix.sum()).tolist()
        self.tokens[0] = 1.0  # Exactly, since the planner counts rounds by it.
