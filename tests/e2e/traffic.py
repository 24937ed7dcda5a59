"""Random arrivals, aborts and preemptions, played against a real engine."""

import time

from hypothesis import assume
from hypothesis import strategies as st

from tests.engines import Answer, greedy
from tests.models import random_prompts

# Prompts are prefixes of a few texts, so that the prefix cache gets hits.
_TEXTS = random_prompts([110] * 3, seed=7)


def scenarios(temperatures):
    params = st.builds(
        greedy,
        st.integers(1, 60),
        temperature=st.sampled_from(temperatures),
        seed=st.integers(0, 9),
        stop_token_ids=st.lists(st.integers(3, 255), max_size=6),
        # This one forces stock steps, so that the two kinds alternate.
        logprobs=st.sampled_from([None] * 11 + [21]),
    )
    prefixes = st.builds(lambda t, n: t[:n], st.sampled_from(_TEXTS), st.integers(1, 110))
    request = st.fixed_dictionaries(
        {
            "prompt": prefixes,
            "params": params,
            "arrives": st.integers(0, 12),
            "aborted_after": st.sampled_from([None] * 16 + list(range(8))),
        }
    )
    return st.fixed_dictionaries(
        {
            "requests": st.lists(request, min_size=2, max_size=8),
            "preempt_all_at": st.sets(st.integers(1, 20), max_size=2),
        }
    )


def staggered(prompts, max_tokens, gap):
    """Greedy requests that arrive `gap` steps apart and are never aborted."""
    return [
        {
            "prompt": prompt,
            "params": greedy(max_tokens),
            "arrives": gap * index,
            "aborted_after": None,
        }
        for index, prompt in enumerate(prompts)
    ]


def play(engine, requests, preempt_all_at=()):
    """Returns each request's last answer, which is partial if it was aborted."""
    front, answers = engine.llm.llm_engine, {}
    last_event = max(r["arrives"] + (r["aborted_after"] or 0) for r in requests)
    for step in range(2000):
        for index, request in enumerate(requests):
            since = step - request["arrives"]
            if since == 0:
                prompt = {"prompt_token_ids": request["prompt"]}
                params, adapter = request["params"], request.get("adapter")
                front.add_request(str(index), prompt, params, lora_request=adapter)
            if since == request["aborted_after"]:
                front.abort_request([str(index)])
        if step in preempt_all_at:
            engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        for output in front.step():
            answers[int(output.request_id)] = Answer.of(output.outputs[0])
        if (
            engine.scheduler.get_num_unfinished_requests()
            and not engine.scheduler.running
        ):
            time.sleep(0.005)  # A grammar is compiling.
        if step >= last_event and not front.has_unfinished_requests():
            return answers
    raise AssertionError("a request never finished")


def assert_nothing_lost(requests, answers, expected):
    for index, (request, whole) in enumerate(zip(requests, expected, strict=True)):
        if request["aborted_after"] is None:
            assert answers[index] == whole
        elif index in answers:
            assert answers[index].tokens == whole.tokens[: len(answers[index].tokens)]


def check(engine, scenario, expected, rounds):
    requests = scenario["requests"]
    with engine.bursts_of(rounds), engine.counting():
        answers = play(engine, **scenario)
    assert_nothing_lost(requests, answers, expected)
    engine.assert_idle()
    # Traffic may leave no step without a prefill. Such an example does not count.
    assume(engine.stats["burst_tokens"] > 0)
