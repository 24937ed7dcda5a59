"""The stages that serve a request's options, and its further outputs."""
