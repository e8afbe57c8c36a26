"""These tests share one embedded system on the CPU, with a table policy and an API key."""
