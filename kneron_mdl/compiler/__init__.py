"""From trained networks to NEF files, and back."""
