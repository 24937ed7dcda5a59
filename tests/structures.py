"""Structured-output requests that a random model of bytes finishes in few tokens."""

import json
import re

import jsonschema
from vllm.sampling_params import StructuredOutputsParams

SCHEMA = {
    "type": "object",
    "properties": {
        "größe": {"enum": ["klein", "riesengroß", "巨大"]},
        "code": {"type": "string", "pattern": "^[a-f]{2,5}$"},
        "ok": {"type": "boolean"},
    },
    "required": ["größe", "code", "ok"],
    "additionalProperties": False,
}
REGEX = "[a-z]{3,9}-(été|冬)[0-9]{4}"
CHOICES = ["positive", "negative", "nöt sure"]
TAG = {
    "type": "structural_tag",
    "format": {
        "type": "tag",
        "begin": "<call>",
        "content": {"type": "json_schema", "json_schema": {"enum": [1, 22, "x"]}},
        "end": "</call>",
    },
}
# The arguments, and a check of a finished answer.
STRUCTURES = {
    "json": ({"json": SCHEMA}, lambda t: not jsonschema.validate(json.loads(t), SCHEMA)),
    "json_object": ({"json_object": True}, lambda t: isinstance(json.loads(t), dict)),
    "regex": ({"regex": REGEX}, lambda text: re.fullmatch(REGEX, text)),
    "choice": ({"choice": CHOICES}, CHOICES.__contains__),
    "grammar": (
        {"grammar": 'root ::= "(" [0-9] ("+" [0-9] | "*x") ")=" [a-z] [a-z]'},
        lambda text: re.fullmatch(r"\(\d(\+\d|\*x)\)=[a-z]{2}", text),
    ),
    "structural_tag": (
        {"structural_tag": json.dumps(TAG)},
        lambda text: re.fullmatch(r'<call>(1|22|"x")</call>', text),
    ),
}


def structured(name):
    return {
        "structured_outputs": StructuredOutputsParams(**STRUCTURES[name][0]),
        "ignore_eos": False,
    }


def assert_valid(name, completion):
    assert completion.finish_reason == "stop"
    assert STRUCTURES[name][1](completion.text), completion.text


def validate_finished(output, params, tokenizer):
    """Check each answer that its grammar ended, and return how many there are."""
    asked = params.structured_outputs
    # These can forbid every token that the grammar allows.
    if asked is None or params.allowed_token_ids or params.bad_words or params.min_tokens:
        return 0
    name = "json" if asked.json else "regex" if asked.regex else "choice"
    ended = [
        completion
        for completion in output.outputs
        if (completion.finish_reason, completion.stop_reason) == ("stop", None)
    ]
    for completion in ended:
        # vLLM's text starts with any bytes of the prompt's unfinished last character.
        text = tokenizer.decode(completion.token_ids[:-1])
        assert STRUCTURES[name][1](text), text
    return len(ended)
