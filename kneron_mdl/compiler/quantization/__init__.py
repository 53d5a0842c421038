"""From float to the KL520's fixed point."""
