"""The CPU's search for drafts, against its definition. CUDA's is tested against that."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.passes import Drafter

pytestmark = pytest.mark.cpu
VOCAB = 5


def expected_drafts(text, searched):
    text = text[-searched:]

    def agreement(place):
        return [k < place and text[place - 1 - k] == text[-1 - k] for k in range(16)]

    place = max(range(len(text)), key=lambda place: (agreement(place), place))
    if not any(agreement(place)):
        return [], 0
    drafts = (text[place:] * 7)[:7]
    return drafts[: [*drafts, VOCAB].index(VOCAB)], [*agreement(place), False].index(
        False
    )


@given(
    st.lists(st.integers(0, VOCAB), min_size=1, max_size=90), st.sampled_from([32, 128])
)
def test_the_drafts_follow_the_most_similar_place(text, searched):
    drafter = Drafter(VOCAB, longest=128, searched=searched)
    drafter.begin(text)
    assert drafter.propose(len(text)) == expected_drafts(text, searched)


def test_a_copy_goes_on_after_a_changed_token():
    drafter, text = Drafter(99, longest=64), [*range(10, 30), 10, 11, 12, 98]
    drafter.begin(text)
    assert drafter.propose(len(text)) == ([*range(14, 21)], 0)
