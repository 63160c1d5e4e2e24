"""Random trips for as long as you like, with ranks killed or stopped on request. See `python -m soak --help`."""
