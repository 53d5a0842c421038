"""A package only so that the wheel takes these pages in."""
