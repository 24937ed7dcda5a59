"""What a round can do, in stages. `pipeline.py` has their order."""
