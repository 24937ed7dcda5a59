"""What the rehearsal serves, and its test serves again by stock steps."""

from tests.engines import greedy
from tests.models import random_prompts

ROUNDS = 2
PROMPTS = [random_prompts([13])[0], [7, 8, 9, 7, 8]]
# The first request of each leaves early, so the batch changes between queued bursts.
PLAIN = {
    "greedy": [greedy(4), greedy(8)],
    "sampled": [greedy(4, temperature=1.5, seed=1), greedy(6, temperature=0.9, seed=2)],
    "filtered": [greedy(4, temperature=1.5, top_k=9, top_p=0.9, seed=3), greedy(6)],
    "options": [greedy(4, repetition_penalty=1.5), greedy(6, min_tokens=3, logprobs=2)],
}
REQUESTS = PLAIN | {
    "repetitive": [greedy(count, allowed_token_ids=[7, 8, 9]) for count in (4, 8)]
}
