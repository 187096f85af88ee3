"""Results as text, figures and a PDF report."""
