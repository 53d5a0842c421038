"""Private plumbing that every host-side folder shares."""
