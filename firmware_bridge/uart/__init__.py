"""Boards on a serial port: the boot ROM, the stubs that it loads, and firmware there."""
