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
