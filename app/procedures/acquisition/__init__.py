"""Display masks and acquire frames, on a bench that is tuned and monitored."""
