"""Source models split into regions for NPUs and the host, compiled, and cached."""
