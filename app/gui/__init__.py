"""The Qt user interface. Widgets display state and collect input; all computation is delegated to `Lab`."""
