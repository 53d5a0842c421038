"""The vendor's Python interfaces, as thin layers over ours."""
