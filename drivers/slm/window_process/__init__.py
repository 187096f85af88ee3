"""An SLM window that runs in a child process."""
