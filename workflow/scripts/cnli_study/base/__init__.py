"""General utilities: errors, atomic writes, locks, hardware detection, formatting and limits."""
