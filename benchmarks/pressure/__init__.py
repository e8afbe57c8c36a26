"""The server under pressure, on real Ray with a tiny model: `python -m benchmarks.pressure [PART ...]`."""
