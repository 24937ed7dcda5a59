"""Structured requests, written for the benchmarks by a language model."""

import json
from typing import Any

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string"}
_YES_OR_NO: Schema = {"type": "boolean"}
_COUNT: Schema = {"type": "integer", "minimum": 0, "maximum": 999}


def _record(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


# A prompt and a schema for each.
REQUESTS: dict[str, tuple[str, Schema]] = {
    "extraction": (
        "Extract the details as JSON: the ferry Morning Star leaves Oban for Mull at "
        "07:45 with 212 passengers, and it is not delayed.",
        _record(
            vessel=_TEXT,
            origin=_TEXT,
            destination=_TEXT,
            departure=_TEXT,
            passengers=_COUNT,
            delayed=_YES_OR_NO,
        ),
    ),
    "tool call": (
        "Call the forecast tool, as JSON, for the next three days in Lisbon in Celsius.",
        _record(
            name={"const": "get_forecast"},
            arguments=_record(
                city=_TEXT, days=_COUNT, unit={"enum": ["celsius", "fahrenheit"]}
            ),
        ),
    ),
    "long string": (
        "Explain in a long paragraph why the sky is blue. Answer as JSON.",
        _record(explanation=_TEXT),
    ),
}
MUCH_FIXED_TEXT = (
    "Fill in the inspection form as JSON: the lift works, its alarm is broken, the "
    "doors close well, and the fault is minor.",
    _record(
        equipment_operates_within_rated_limits=_YES_OR_NO,
        emergency_alarm_reaches_the_control_room=_YES_OR_NO,
        landing_doors_close_without_obstruction=_YES_OR_NO,
        severity_of_the_worst_finding={
            "enum": ["minor, repair at the next visit", "serious, take out of service"]
        },
        follow_up_visit_is_required=_YES_OR_NO,
    ),
)

# With answers, for a model that can only recite one.
ORDERS = {
    "type": "array",
    "items": _record(item=_TEXT, quantity=_COUNT, in_stock=_YES_OR_NO),
}


def orders_answer(customer: int) -> str:
    items = ["brass hinge for a garden gate", "oak shelf", "wool blanket in dark green"]
    orders = [
        {"item": f"{items[n % 3]}, size {n}", "quantity": n, "in_stock": n % 2 == 0}
        for n in range(customer, customer + 20)
    ]
    return json.dumps(orders)
