"""The KL730, and the KL630, which is the same design with fewer cores and less memory."""
