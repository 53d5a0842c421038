"""Boards and dongles on USB, through their firmware."""
