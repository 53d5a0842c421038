"""From float to a chip's fixed point."""
