"""Is put on the search path of the processes that a script starts, and of no other."""
