"""Arrays and pictures to and from the bytes that the NPU reads and writes."""
