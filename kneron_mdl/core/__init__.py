"""What also runs under MicroPython. Import the modules by name: each one costs heap."""
