"""Real faults on a real cluster, and a comparison of what clients were told with the final log."""
