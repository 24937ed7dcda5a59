"""Chat messages whose answers copy much, or nothing, from the message."""

CODE_EDIT = """Repeat this code exactly, but rename the class `Shelf` to `Rack`.

```python
class Shelf:
    def __init__(self, capacity):
        self.capacity = capacity
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        if sum(self.items.values()) + count > self.capacity:
            raise OverflowError("there is no room left")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError("not enough in stock")
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]
```"""

QUOTE = """Here is a notice from a harbour office.

"The north pier closes for repairs on the first of March and reopens when the new \
fenders are in place. Boats that usually tie up there may use the visitors' pontoon \
free of charge. Fuel is still sold at the south quay between eight in the morning and \
five in the afternoon. Please keep the slipway clear at all times, because the lifeboat \
may need it without warning. Owners who have not yet returned their gate keys should \
leave them at the office before the work begins."

Copy the notice word for word."""

CHAT = [
    "Explain to a curious child why the sea is salty but rivers are not.",
    "I have a free weekend and a bicycle. What should I think about before a long ride?",
    "What makes a short story memorable? Give your opinion with reasons.",
]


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
        CODE_EDIT,
        _edit(
            "Add type hints to this function.",
            """def merge(left, right):
    result, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            result.append(left[i])
            i += 1
        else:
            result.append(right[j])
            j += 1
    return result + left[i:] + right[j:]""",
        ),
        _edit(
            "Replace each print with logging.info.",
            """def copy_reports(source, target, suffix=".csv"):
    copied = 0
    for path in sorted(Path(source).glob("*" + suffix)):
        if (Path(target) / path.name).exists():
            print("skipping", path.name)
            continue
        shutil.copy2(path, target)
        copied += 1
    print("copied", copied, "reports")
    return copied""",
        ),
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
