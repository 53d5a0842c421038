"""The two faces of `inspect`: tables in a terminal, and a web page."""
