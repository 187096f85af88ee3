"""File input and output: run directories, targets, file formats, imports and exports."""
