"""Chat messages whose answers copy much, or nothing, from the message."""

from vllm_plugin_zero.cli.prompts import own_chats

CHAT, DOCUMENTS, EDITS = (
    [chat.messages[0]["content"] for chat in own_chats()[kind]]
    for kind in ("chat", "documents", "edits")
)
CODE_EDIT = EDITS[0]
_INTRODUCTION, _NOTICE, _ = DOCUMENTS[0].split("\n\n")
QUOTE = f'{_INTRODUCTION}\n\n"{_NOTICE}"\n\nCopy the notice word for word.'


def _edit(task: str, code: str) -> str:
    return f"{task} Answer with the whole new code only.\n\n```python\n{code}\n```"


# Model-written. The first two of each kind chose the draft head's design, and the other
# four took no part in that.
BY_KIND = {
    "chat": [
        *CHAT,
        "How do I keep basil alive on a windowsill through the winter?",
        "Why do some metals rust while others do not?",
        "Write a short, kind note that declines an invitation to a wedding.",
    ],
    "code edits": [
        *EDITS,
        _edit(
            "Rename the variable `acc` to `balance`.",
            """def replay(entries, overdraft=0):
    acc, refused = 0, []
    for day, amount, memo in entries:
        if acc + amount < -overdraft:
            refused.append((day, memo))
        else:
            acc += amount
    return {"closing": round(acc, 2), "refused": refused}""",
        ),
        _edit(
            "Make the default timeout 30 in place of 5.",
            """def fetch_tides(station, timeout=5, retries=3):
    for attempt in range(retries):
        try:
            reply = session.get(BASE + station, timeout=timeout)
            reply.raise_for_status()
            return [row["height"] for row in reply.json()["tides"]]
        except ConnectionError:
            time.sleep(2**attempt)
    raise RuntimeError(f"no answer from {station}")""",
        ),
        _edit(
            "Add a one-line docstring to each method.",
            """class Ring:
    def __init__(self, size):
        self.slots, self.head = [None] * size, 0

    def push(self, value):
        self.slots[self.head % len(self.slots)] = value
        self.head += 1

    def newest(self):
        return self.slots[(self.head - 1) % len(self.slots)]""",
        ),
    ],
    "JSON": [
        "List four planets as JSON, each with its name, radius in km and moons.",
        "Write a JSON configuration for a small web shop, with database and cache.",
        "Give three made-up library books as JSON, with title, author, year and topics.",
        "Describe a pancake recipe as JSON, with ingredients and numbered steps.",
        "Write a JSON schema for a train ticket, with five properties.",
        "Return a weekly timetable of a music school as JSON.",
    ],
    "German": [
        "Erkläre auf Deutsch, warum es im Winter früher dunkel wird.",
        "Schreibe auf Deutsch einen kurzen Brief an eine Nachbarin, die umzieht.",
        "Was sollte man in Hamburg unbedingt sehen? Antworte auf Deutsch.",
        "Beschreibe auf Deutsch, wie man ein Fahrrad für den Frühling pflegt.",
        "Erzähle auf Deutsch eine kleine Geschichte über einen Leuchtturm.",
        "Warum ist Schlaf wichtig für die Gesundheit? Antworte auf Deutsch.",
    ],
    "French": [
        "Explique en français pourquoi les feuilles tombent en automne.",
        "Écris en français une courte lettre pour remercier un professeur.",
        "Que faut-il visiter à Lyon en deux jours ? Réponds en français.",
        "Décris en français comment préparer une soupe de légumes.",
        "Raconte en français une petite histoire sur un facteur et son chien.",
        "Quels sont les avantages du train par rapport à l'avion ? Réponds en français.",
    ],
}
TUNING_PROMPTS = 2
