"""A server under every kind of traffic at once, with each answer checked."""
