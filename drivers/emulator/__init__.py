"""An emulated fiber bench that implements the interfaces of the real devices, and an emulated retina."""
