"""The layer, its schedules, and how a layer joins an existing block."""
