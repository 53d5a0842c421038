"""The two faces of `eval`: text in a terminal, and a web page."""
