"""The application layer: the Lab, its procedures and files, the command line and the window."""
