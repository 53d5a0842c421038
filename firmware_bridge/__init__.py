"""Flashing and running real and virtual boards."""
