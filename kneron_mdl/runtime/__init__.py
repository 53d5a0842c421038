"""Sessions and the devices they run on."""
