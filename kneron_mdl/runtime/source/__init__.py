"""Source models in a session: partitioning, compiling, caching and recording."""
