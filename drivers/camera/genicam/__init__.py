"""The GenICam camera driver, on harvesters."""
