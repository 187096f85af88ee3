"""The pages of the main window, with one module or package per page."""
