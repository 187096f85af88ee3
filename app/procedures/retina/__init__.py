"""The paper's second task: low-dimensional stimuli that drive a retina as the originals do."""
