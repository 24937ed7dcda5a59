"""What a round can do, one stage in each file. `pipeline.py` has their order."""
