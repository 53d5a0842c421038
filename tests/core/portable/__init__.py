"""Tests and scripts in the MicroPython subset. Pytest runs the tests, and so does `runner`."""
