"""Code that all models share: compute devices, metrics, training and the control loop."""
